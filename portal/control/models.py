from django.db import models


class Pulse(models.Model):
    """One row: when the scheduler last ran, and since when it has been able to see the nodes."""

    ticked_at = models.DateTimeField()
    watching_since = models.DateTimeField()
