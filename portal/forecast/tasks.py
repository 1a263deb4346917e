import logging
import sys
import threading

from django.db import connection

from portal import celery
from portal.celery import app
from portal.forecast import estimates

logger = logging.getLogger(__name__)

# A tick gives up the interpreter at every query, and by default waits 5 ms to get it back.
SWITCH_INTERVAL_S = 0.0002
_running = threading.Lock()


@app.task(name=celery.FORECAST)
def forecast() -> None:
    """In a thread, since the solo worker that calls this may be the one that ticks."""
    if not _running.locked() and estimates.are_due() and _running.acquire(blocking=False):
        threading.Thread(target=_refresh, name="forecast", daemon=True).start()


def _refresh() -> None:
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    try:
        estimates.refresh()
    except Exception:
        logger.exception("Could not estimate when jobs will start")
    finally:
        sys.setswitchinterval(usual_s)
        _running.release()
        connection.close()
