"""The web server, the worker and beat. Each is a process, except under `up`."""

import gc
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from celery import beat
from celery.exceptions import SecurityWarning
from django.conf import settings
from django.core.management import CommandError, CommandParser

from agents.protocol.messages import MAX_MESSAGE_BYTES
from portal.celery import TICK, app, register_tasks
from portal.core import wakeups
from portal.server import allocator
from portal.serving import garbage


def add_address_arguments(parser: CommandParser) -> None:
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on; default: 127.0.0.1"
    )


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise CommandError(
            f"Cannot listen on {host} port {port}; choose another with --port. {error}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    if not settings.PUBLIC_URL and host not in settings.ALLOWED_HOSTS:
        settings.ALLOWED_HOSTS.append("*")  # it is reached by names that we were not told
    return listener


def serve_web(listener: socket.socket) -> None:
    config = uvicorn.Config(
        "portal.asgi:application",
        http="h11",  # httptools bounds no header, and drops the body of a request that offers h2c
        lifespan="off",
        log_config=None,
        access_log=False,  # paths may hold sign-in links
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # it would pack the same overview anew for each browser
        timeout_keep_alive=75,
        timeout_graceful_shutdown=3,
    )
    config.load()
    _tune_the_interpreter(garbage.WEB_THRESHOLDS)
    uvicorn.Server(config).run([listener])


def _tune_the_interpreter(thresholds: tuple[int, int, int]) -> None:
    """Once the code is loaded."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*thresholds)
    in_background(lambda: garbage.keep_collecting(allocator.trim_heap), "garbage")
    sys.setswitchinterval(0.001)  # a thread waits so long for the interpreter after each query


def worker(queues: Sequence[str]) -> Callable[[], None]:
    register_tasks()
    return _consumer(queues)


def wakeup_listener() -> Callable[[], None]:
    """For `up`, whose own loop ticks: it hears what other processes ask for through Redis."""
    app.task(name=TICK.task)(wakeups.send_again)
    return _consumer([TICK.queue])


def _consumer(queues: Sequence[str]) -> Callable[[], None]:
    """A solo worker: prefork would close the database's pool around every task."""
    warnings.filterwarnings("ignore", category=SecurityWarning)  # about pickle, which is off
    controller: Any = app.WorkController(
        pool_cls="solo",
        concurrency=1,
        queues=list(queues),
        hostname=f"gpuyard@{socket.gethostname()}",
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
    )
    _tune_the_interpreter(garbage.WORKER_THRESHOLDS)
    start: Callable[[], None] = controller.start
    return start


def beat_service() -> Callable[[], None]:
    service: Any = beat.Service(app, scheduler_cls=app.conf.beat_scheduler)
    start: Callable[[], None] = service.start
    return start


def in_background(work: Callable[[], None], name: str) -> None:
    threading.Thread(target=work, name=name, daemon=True).start()


def require_redis(command: str) -> None:
    if not settings.REDIS_URL:
        raise CommandError(
            f"`{command}` as a process of its own needs REDIS_URL. Without Redis, use `up`."
        )


def url_of(listener: socket.socket) -> str:
    """The address at which this machine reaches it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    settings.ALLOWED_HOSTS.append(host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def leave_on_term() -> None:
    """At once: a tick cut short rolls back. A container's first process needs the handler."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
