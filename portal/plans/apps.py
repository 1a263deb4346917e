from django.apps import AppConfig

from portal.celery import app

ADVANCE = "gpuyard.advance_plans"


class PlansConfig(AppConfig):
    name = "portal.plans"

    def ready(self) -> None:
        options = {"queue": "forecast", "expires": 5}
        app.conf.beat_schedule[ADVANCE] = {"task": ADVANCE, "schedule": 1, "options": options}
