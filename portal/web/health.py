"""/healthz for monitors, and the check that open pages make for a stalled scheduler."""

import shutil
import threading
from pathlib import Path
from urllib.parse import quote

from django.contrib.auth.decorators import login_not_required
from django.db import Error as DatabaseError
from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from portal.cluster.models import Node

# Set while `gpuyard-server up` waits for its local nodes.
starting = threading.Event()
LEAST_ROOM_BYTES = 64 << 10  # about what one submission writes


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        Node.objects.exists()
    except DatabaseError:
        return HttpResponse("the database does not answer\n", "text/plain", 503)
    if _is_database_full():
        return HttpResponse("the database's disk is full\n", "text/plain", 503)
    if starting.is_set():
        response = HttpResponse("starting\n", "text/plain", 503)
        response._has_been_logged = True  # type: ignore[attr-defined]  # expected, so no error
        return response
    return HttpResponse("ok\n", "text/plain")


def _is_database_full() -> bool:
    """Only SQLite's disk can be seen from here."""
    if connection.vendor != "sqlite":
        return False
    return shutil.disk_usage(Path(connection.settings_dict["NAME"]).parent).free < LEAST_ROOM_BYTES


@never_cache
def banners(request: HttpRequest) -> HttpResponse:
    """Open pages poll this, since the worker that would push the news may be what has stopped."""
    response = render(request, "parts/stalled_banner.html")
    response["Signed-In-As"] = quote(request.user.get_username())
    return response
