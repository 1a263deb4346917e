import time

from portal import celery, wakeups
from portal.celery import app
from portal.control import overview, tick
from portal.inventory.models import Node
from portal.telemetry import history


@app.task(name=celery.TICK)
def run_tick() -> None:
    if not tick.tick():  # the tick under way may have read before the commit that woke this one
        time.sleep(0.05)
        wakeups.send()


@app.task(name=celery.PUBLISH)
def publish() -> None:
    overview.publish()


@app.task(name=celery.ROLL_UP)
def roll_up() -> None:
    nodes = Node.objects.filter(retired_at=None).values_list("pk", flat=True)
    history.roll_up([history.CLUSTER, *map(history.node_source, nodes)], time.time())
