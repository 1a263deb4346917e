from typing import ClassVar

from django.db import models


class Rollup(models.Model):
    """The means of one source's samples over a span. There is no row for a gap."""

    source = models.CharField(max_length=32)
    span_s = models.PositiveIntegerField()
    start = models.DateTimeField()
    means = models.JSONField()  # by subject, then by metric

    class Meta:
        indexes: ClassVar = [models.Index(fields=["span_s", "start"])]
        constraints: ClassVar = [
            models.UniqueConstraint(fields=["source", "span_s", "start"], name="one_rollup_a_span")
        ]
