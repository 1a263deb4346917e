import errno
import sys

from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.views.defaults import server_error

RETRY_AFTER_S = 2


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if request.path.startswith("/api/"):
        return JsonResponse(
            {"detail": "No such route. They are listed at /api/v1/docs/."}, status=404
        )
    return render(request, "404.html", status=404)


def failed(request: HttpRequest) -> HttpResponse:
    """What will pass is a 503, which clients wait out. They give up on a 500."""
    error = sys.exception()
    if isinstance(error, OperationalError | InterfaceError):
        cause = "The portal's database does not answer."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = "The portal's disk is full."
    else:
        return server_error(request)
    headers = {"Retry-After": RETRY_AFTER_S}
    if request.path.startswith("/api/"):
        return JsonResponse({"detail": cause}, status=503, headers=headers)
    return HttpResponse(render_to_string("500.html", {"cause": cause}), status=503, headers=headers)
