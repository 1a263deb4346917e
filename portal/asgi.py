import os

import django
from channels.routing import ProtocolTypeRouter, URLRouter

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
django.setup(set_prefix=False)

# These import models, so they come after Django's set-up.
from portal import urls  # noqa: E402
from portal.interactive.gateway import Gateway  # noqa: E402
from portal.serving import concurrency_limit, request_limits  # noqa: E402
from portal.serving.handler import Handler  # noqa: E402

application = Gateway(
    concurrency_limit.ConcurrencyLimit(
        ProtocolTypeRouter(
            {
                "http": request_limits.BodyLimit(Handler()),
                "websocket": URLRouter(urls.socket_patterns),
            }
        )
    )
)
