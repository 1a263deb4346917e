from portal.accounts import tokens
from portal.accounts.models import User
from portal.server.user_command import UserCommand


class Command(UserCommand):
    help = "Print a new API token for a user."

    def line_for(self, user: User) -> str:
        return tokens.issue(user, "gpuyard-server token")[1]
