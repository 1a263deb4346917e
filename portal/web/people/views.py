"""Teams and users: every member sees them, and admins change them."""

from collections import defaultdict
from typing import Any
from urllib.parse import quote

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from portal.jobs import former_members, queries
from portal.people import guarantees, invitations, services
from portal.people.models import Membership, Team, User
from portal.reports import shared_overview
from portal.web.common import (
    SignedIn,
    admins_only,
    errors_as_messages,
    errors_into,
    portal_url,
    posted,
)
from portal.web.forms.concurrent_edits import editing, to_edit
from portal.web.people.forms import TeamForm, UserForm
from scheduler.gpu_shares import as_gpus


def people(request: SignedIn) -> HttpResponse:
    teams, users = Team.objects.in_bulk(), User.objects.in_bulk()
    teams_of, members_of, leads_of = (defaultdict[int, list[Any]](list) for _ in range(3))
    rows = Membership.objects.filter(team__in=teams, user__in=users).order_by("team__name", "pk")
    for team, user, is_lead in rows.values_list("team", "user", "is_lead"):
        teams_of[user].append(teams[team])
        members_of[team].append(users[user])
        leads_of[team] += [users[user]] * is_lead
    held, queued = shared_overview.held_by(), queries.queued_jobs()
    context = {
        "warnings": guarantees.warnings(),
        "teams": [
            (
                team,
                len(members_of[pk]),
                leads_of[pk],
                as_gpus(held.team[team.name]),
                queued.team[pk],
            )
            for pk, team in teams.items()
        ],
        "users": [
            (user, teams_of[pk], as_gpus(held.owner[user.username]), queued.owner[pk])
            for pk, user in users.items()
        ],
    }
    return render(request, "people/list.html", context)


@admins_only
@editing
def edit_team(request: SignedIn, name: str = "") -> HttpResponse:
    team = to_edit(request, Team.objects.all(), name=name) if name else None
    form = TeamForm(posted(request), team)
    if form.is_valid():
        if name and "what_if" in request.POST:
            return _what_if("teams", name, form)
        with errors_into(form):
            messages.success(request, f"Saved team {services.save_team(form.team())}.")
            return redirect("people")  # which warns if the guarantees now exceed the cluster
    context = {"form": form, "heading": f"Team {name}" if name else "Add a team", "name": name}
    context["why_not_deletable"] = team and services.why_not_deletable(team, only_if_empty=True)
    return render(request, "people/edit.html", context, status=400 if form.errors else 200)


@require_POST
@admins_only
def delete_team(request: SignedIn, name: str) -> HttpResponse:
    team = get_object_or_404(Team, name=name)
    with errors_as_messages(request):
        services.delete_team(team, only_if_empty=True)
        messages.success(request, f"Deleted team {name}.")
        return redirect("people")
    return redirect("team-edit", name)


@admins_only
def add_user(request: SignedIn) -> HttpResponse:
    form = UserForm(posted(request), None)
    if form.is_valid():
        with errors_into(form):
            user = services.save_user(form.instance, form.cleaned_data["teams"])
            if user.is_active:
                return _invitation(request, user, by_email="by_email" in request.POST)
            messages.success(request, f"Saved {user}.")
            return redirect("people")
    return _user_page(request, form, "")


@admins_only
@editing
def edit_user(request: SignedIn, username: str) -> HttpResponse:
    form = UserForm(posted(request), to_edit(request, User.objects.all(), username=username))
    if form.is_valid():
        if "what_if" in request.POST:
            return _what_if("users", username, form)
        with errors_into(form):
            user = services.save_user(form.instance, form.changes.get("teams"))
            messages.success(request, f"Saved {user}.")
            if former_members.leftovers(user):
                return redirect("user-edit", user.username)
            return redirect("people")
    return _user_page(request, form, username)


def _what_if(kind: str, name: str, form: TeamForm | UserForm) -> HttpResponse:
    assert isinstance(form.data, QueryDict)
    return redirect(f"/what-if/{kind}/{quote(name)}/?{form.data.urlencode()}")


def _user_page(request: SignedIn, form: UserForm, username: str) -> HttpResponse:
    person = User.objects.filter(username=username).first()
    context = {
        "form": form,
        "heading": f"User {username}" if username else "Add a user",
        "person": person,
        "leftovers": former_members.leftovers(person) if person else [],
        "is_user": True,
        "mails": bool(settings.EMAIL_HOST),
    }
    return render(request, "people/edit.html", context, status=400 if form.errors else 200)


@require_POST
@admins_only
def invite(request: SignedIn, username: str) -> HttpResponse:
    user = get_object_or_404(User, username=username)
    with errors_as_messages(request):
        return _invitation(request, user, by_email="by_email" in request.POST)
    return redirect("user-edit", username)


def _invitation(request: SignedIn, user: User, by_email: bool) -> HttpResponse:
    made = invitations.invite(user, portal_url(request), by_email and bool(user.email))
    return render(request, "people/invitation.html", {"invited": user, **vars(made)})
