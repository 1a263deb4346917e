import os

from channels.routing import ProtocolTypeRouter, URLRouter
from django.core.asgi import get_asgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
_django = get_asgi_application()

# These import models, so they come after Django's set-up.
from portal import guards, turns, urls, wakeups  # noqa: E402
from portal.interactive.gateway import Gateway  # noqa: E402

wakeups.start_sending()
application = Gateway(
    turns.Turns(
        ProtocolTypeRouter(
            {"http": guards.BodyLimit(_django), "websocket": URLRouter(urls.socket_patterns)}
        )
    )
)
