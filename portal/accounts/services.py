"""The one way to change people and teams, for pages, REST and commands alike."""

from collections.abc import Collection, Iterable

from django.db import transaction
from django.db.models import ProtectedError
from rest_framework.serializers import ValidationError

from portal.accounts.models import Team, User
from portal.wakeups import wake_scheduler

DEFAULT_TEAM = "default"


@transaction.atomic
def save_team(team: Team, members: Iterable[User] | None = None) -> Team:
    team.guaranteed_by_type = {k.lower(): n for k, n in team.guaranteed_by_type.items() if n}
    guarantee = team.for_scheduler().guarantee
    if team.max_gpus is not None and guarantee > team.max_gpus:
        text = f"The cap of {team.max_gpus} is below the guarantee of {guarantee}."
        raise ValidationError({"max_gpus": [text]})
    team.save()
    if members is not None:
        team.members.set(members)
    wake_scheduler()
    return team


def delete_team(team: Team) -> None:
    try:
        team.delete()
    except ProtectedError:
        text = f"Team {team} has jobs on record. To stop new ones, set its cap to 0."
        raise ValidationError({"name": [text]}) from None


@transaction.atomic
def save_user(user: User, teams: Collection[Team] | None = None) -> User:
    """A new user with no team joins the default one, so that they can submit at once."""
    is_new = user.pk is None
    admins = User.objects.select_for_update(no_key=True).filter(is_admin=True, is_active=True)
    if [admin.pk for admin in admins] == [user.pk] and not (user.is_admin and user.is_active):
        raise ValidationError({"is_admin": ["This is the only admin. Make another one first."]})
    if not user.password:
        user.set_unusable_password()
    user.save()
    if teams is not None:
        user.teams.remove(*user.teams.exclude(pk__in=[team.pk for team in teams]))
        for team in teams:  # one by one, since the first joined is the default
            user.teams.add(team)
    if is_new and not user.teams.exists():
        user.teams.add(Team.objects.get_or_create(name=DEFAULT_TEAM)[0])
    wake_scheduler()
    return user
