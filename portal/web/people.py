"""Teams and users: every member sees them, and admins change them."""

from typing import Any, ClassVar

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from portal.accounts import services, tokens
from portal.accounts.models import MAX_GPUS, Team, User
from portal.control import overview
from portal.inventory import queries as inventory
from portal.jobs import queries
from portal.web.common import SignedIn, admins_only, errors_into, portal_url, posted


class TeamForm(forms.ModelForm[Team]):
    class Meta:
        model = Team
        fields = ("name", "weight", "guaranteed_gpus", "max_gpus")

    def __init__(self, data: Any, instance: Team | None) -> None:
        super().__init__(data, instance=instance)
        before = self.instance.guaranteed_by_type
        self._types = sorted({*inventory.gpu_types(), *before})
        for name in self._types:
            self.fields[f"of_{name}"] = forms.IntegerField(
                label=f"Of them, {name}",
                initial=before.get(name),
                required=False,
                min_value=0,
                max_value=MAX_GPUS,
            )
        self.order_fields(["name", "weight", "max_gpus"])

    def team(self) -> Team:
        self.instance.guaranteed_by_type = {
            name: self.cleaned_data[f"of_{name}"] for name in self._types
        }
        return self.instance


class UserForm(forms.ModelForm[User]):
    teams = forms.ModelMultipleChoiceField(
        Team.objects.all(), required=False, widget=forms.CheckboxSelectMultiple
    )

    class Meta:
        model = User
        fields = ("username", "teams", "unix_account", "max_gpus", "is_admin", "is_active")
        help_texts: ClassVar = {
            "is_active": "Without it they cannot sign in, and their tokens stop working.",
        }


def people(request: SignedIn) -> HttpResponse:
    context = {
        "teams": Team.objects.prefetch_related("members"),
        "guaranteed": sum(team.for_scheduler().guarantee for team in Team.objects.all()),
        "gpus": len(overview.current().gpus),
        "users": User.objects.prefetch_related("teams"),
        "team_held": queries.held_gpus("team"),
        "team_queued": queries.queued_jobs("team"),
        "user_held": queries.held_gpus("owner"),
        "user_queued": queries.queued_jobs("owner"),
    }
    return render(request, "people/list.html", context)


@admins_only
def edit_team(request: SignedIn, name: str = "") -> HttpResponse:
    form = TeamForm(posted(request), instance=get_object_or_404(Team, name=name) if name else None)
    if form.is_valid():
        with errors_into(form):
            messages.success(request, f"Saved team {services.save_team(form.team())}.")
            return redirect("people")
    context = {"form": form, "heading": f"Team {name}" if name else "Add a team"}
    return render(request, "people/edit.html", context, status=400 if form.errors else 200)


@never_cache
@admins_only
def edit_user(request: SignedIn, username: str = "") -> HttpResponse:
    form = UserForm(
        posted(request), instance=get_object_or_404(User, username=username) if username else None
    )
    if form.is_valid():
        with errors_into(form):
            user = services.save_user(form.instance, form.cleaned_data["teams"])
            if not username:
                return _invitation(request, user)
            messages.success(request, f"Saved {user}.")
            return redirect("people")
    context = {
        "form": form,
        "heading": f"User {username}" if username else "Add a user",
        "username": username,
    }
    return render(request, "people/edit.html", context, status=400 if form.errors else 200)


@never_cache
@require_POST
@admins_only
def invite(request: SignedIn, username: str) -> HttpResponse:
    return _invitation(request, get_object_or_404(User, username=username))


def _invitation(request: SignedIn, user: User) -> HttpResponse:
    link = portal_url(request) + tokens.invitation_path(user)
    return render(request, "people/invitation.html", {"invited": user, "link": link})
