import os

import django
from channels.routing import ProtocolTypeRouter, URLRouter

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
django.setup(set_prefix=False)

# These import models, so they come after Django's set-up.
from portal import guards, turns, urls, wakeups  # noqa: E402
from portal.handler import Handler  # noqa: E402
from portal.interactive.gateway import Gateway  # noqa: E402

wakeups.start_sending()
application = Gateway(
    turns.Turns(
        ProtocolTypeRouter(
            {"http": guards.BodyLimit(Handler()), "websocket": URLRouter(urls.socket_patterns)}
        )
    )
)
