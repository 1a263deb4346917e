"""Thousandths of a GPU in an answer."""

from typing import Any

from rest_framework import serializers

from scheduler.gpu_shares import as_gpus


class ThousandthsField(serializers.FloatField):
    """Shown in GPUs, as 0.25. A whole number stays an integer."""

    def to_representation(self, value: float) -> Any:
        return as_gpus(int(value))
