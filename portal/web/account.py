"""Signing in, and one's own password and tokens."""

from django import forms
from django.contrib import messages
from django.contrib.auth import login, update_session_auth_hash
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import PasswordChangeForm, SetPasswordForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET, require_POST

from portal.accounts import tokens
from portal.accounts.models import Token, User
from portal.web.common import SignedIn, portal_url, posted


class TokenForm(forms.Form):
    name = forms.CharField(label="What is it for?", max_length=100, initial="command line")


@login_not_required
@require_GET
def sign_in_by_link(request: HttpRequest, pk: int, token: str) -> HttpResponse:
    user = User.objects.filter(pk=pk, is_active=True).first()
    if not tokens.SignInLinks().check_token(user, token):
        messages.error(
            request,
            "That link was used or has expired. `gpuyard-server link NAME` prints a new one.",
        )
        return redirect("dashboard" if request.user.is_authenticated else "sign-in")
    login(request, user)
    return redirect("dashboard")


@never_cache
def account(request: SignedIn) -> HttpResponse:
    form, secret = TokenForm(posted(request), label_suffix=""), ""
    if form.is_valid():
        _, secret = tokens.issue(request.user, form.cleaned_data["name"])
    return render(
        request,
        "account/account.html",
        {"form": form, "secret": secret, "url": portal_url(request)},
    )


@require_POST
def revoke_token(request: SignedIn, pk: int) -> HttpResponse:
    get_object_or_404(Token, pk=pk, user=request.user).delete()
    messages.success(request, "The token is revoked.")
    return redirect("account")


def password(request: SignedIn) -> HttpResponse:
    kind = PasswordChangeForm if request.user.has_usable_password() else SetPasswordForm
    form = kind(request.user, posted(request))
    if form.is_valid():
        update_session_auth_hash(request, form.save())
        messages.success(request, "Your password is set.")
        return redirect("account")
    return render(request, "account/password.html", {"form": form, "validlink": True})
