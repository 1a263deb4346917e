"""Periodic work: announce jobs' events, and deliver notices."""

from portal.core.background import BackgroundTask
from portal.core.prepared import prepared
from portal.notifications import delivery, services

_any_event = prepared(lambda: services.events_to_announce().values_list("pk")[:1])
_announcing = BackgroundTask("announce", services.announce_events, lambda: bool(_any_event()))
_delivering = BackgroundTask("deliver", delivery.deliver, lambda: delivery.due().exists())


def notify() -> None:
    _announcing.start()
    _delivering.start()
