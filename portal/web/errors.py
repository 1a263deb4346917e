"""Error pages, each with a way back."""

import sys
from urllib.parse import unquote, urlsplit

from django.contrib import messages
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseNotAllowed,
    HttpResponseRedirect,
    JsonResponse,
)
from django.shortcuts import render
from django.template.loader import render_to_string
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.defaults import server_error

from portal.core import outages
from portal.serving.request_limits import View
from portal.web.forms import duplicates, expired_session, return_links, signature

RETRY_AFTER_S = 2
GONE = "That was already gone, so nothing was done."


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if request.path.startswith("/api/"):
        return JsonResponse(
            {"detail": "No such route. They are listed at /api/v1/docs/."}, status=404
        )
    signed = signature.of(request) if request.method == "POST" else None
    if signed and signed.author and signed.author == request.user.pk:
        return _gone(request, signed)
    return render(request, "404.html", {"back": return_links.list_above(request.path)}, status=404)


def _gone(request: HttpRequest, signed: signature.Signature) -> HttpResponse:
    """The answer to a form of ours whose object has been deleted since the page was drawn."""
    if unquote(urlsplit(signed.page).path) == request.path:
        return HttpResponseRedirect(
            expired_session.keep(request, signed)
        )  # which shows what was typed
    messages.warning(request, GONE)
    if return_links.is_about_the_same(signed.page, request):
        return HttpResponseRedirect(return_links.list_above(request.path))
    return HttpResponseRedirect(signed.page)


def csrf_failed(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Each sign-in changes the CSRF token, so this mostly meets a page that was left open."""
    signed, route = signature.of(request), request.resolver_match
    if signed and signed.author and not (route and route.url_name in duplicates.SIGN_IN_OR_OUT):
        return expired_session.answer_stale_form(request, signed)
    if signed and route and route.url_name in ("sign-in", "oidc") and request.user.is_authenticated:
        messages.info(request, f"You had signed in as {request.user} meanwhile, in another tab.")
        wanted = request.POST.get("next", "")
        return HttpResponseRedirect(
            wanted if url_has_allowed_host_and_scheme(wanted, None) else "/"
        )
    context = {"back": return_links.page_of_form(request)}
    return render(request, "errors/403_csrf.html", context, status=403)


def explain_wrong_method(view: View) -> View:
    """Django's own answer to opening a button's address is an empty page."""

    def explained(request: HttpRequest) -> HttpResponse:
        response = view(request)
        if isinstance(response, HttpResponseNotAllowed):
            context = {"back": return_links.list_above(request.path)}
            response.content = render_to_string("errors/405.html", context, request)
        return response

    return explained


def failed(request: HttpRequest) -> HttpResponse:
    """A passing failure gets a 503, which clients retry. They give up on a 500."""
    cause = outages.cause_of(sys.exception())
    if cause is None:
        return server_error(request)
    headers = {"Retry-After": RETRY_AFTER_S}
    if request.path.startswith("/api/"):
        return JsonResponse({"detail": cause}, status=503, headers=headers)
    return HttpResponse(render_to_string("500.html", {"cause": cause}), status=503, headers=headers)
