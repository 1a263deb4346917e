from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError, CommandParser
from django.db import transaction

from portal import links
from portal.accounts import services, tokens
from portal.accounts.models import Team, User
from portal.server import database
from portal.server.user_command import AuditedCommand


class Command(AuditedCommand):
    help = "Add a user, or add rights and teams to one who exists."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name")
        parser.add_argument("--admin", action="store_true")
        parser.add_argument(
            "--team", action="append", default=[], help="made if need be; may be repeated"
        )
        parser.add_argument("--unix-account", metavar="ACCOUNT", help="under which their jobs run")

    def handle(self, *args: Any, **options: Any) -> None:
        database.migrate_if_new()
        user = User.objects.filter(username=options["name"]).first() or User(
            username=options["name"]
        )
        is_new = user.pk is None
        user.is_admin |= options["admin"]
        user.unix_account = options["unix_account"] or user.unix_account
        try:
            with transaction.atomic():
                user.full_clean(exclude=["password"])
                teams = [_team(name) for name in options["team"]]
                services.save_user(user, teams if is_new else [*user.teams.all(), *teams])
        except ValidationError as error:
            causes = (f"{field}: {' '.join(texts)}" for field, texts in error.message_dict.items())
            raise CommandError(" ".join(causes)) from None
        self.stdout.write(f"{'Added' if is_new else 'Updated'} {user}.")
        if not user.has_usable_password():
            self.stdout.write(
                f"They choose a password here:\n{links.absolute(tokens.invitation_path(user))}"
            )


def _team(name: str) -> Team:
    Team(name=name).clean_fields()
    return Team.objects.get_or_create(name=name)[0]
