"""Amounts of GPU in an answer, such as 2 or 0.25. A whole number stays an integer."""

from typing import Any

from rest_framework import serializers

from scheduler.gpu_shares import as_gpus


class GpusField(serializers.FloatField):
    def to_representation(self, value: float) -> Any:
        return value


class ThousandthsField(serializers.FloatField):
    def to_representation(self, value: float) -> Any:
        return as_gpus(int(value))
