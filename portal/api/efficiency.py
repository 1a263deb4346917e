"""How a job's use of its GPUs looks in REST."""

from typing import Any

from rest_framework import serializers


class IdleSerializer(serializers.Serializer[Any]):
    idle_gpus = serializers.IntegerField()
    held_gpus = serializers.IntegerField()
    warned_at = serializers.DateTimeField(allow_null=True)
    extended_until = serializers.DateTimeField(allow_null=True)
    reclaim_at = serializers.DateTimeField(allow_null=True)


class HeldShareSerializer(serializers.Serializer[Any]):
    gpus = serializers.FloatField()
    memory_mib = serializers.IntegerField(help_text="What it may use.")
    kept_by = serializers.CharField(
        allow_null=True, help_text="driver, watchdog or nothing. Null if its node has not said."
    )
    is_simulated = serializers.BooleanField()


class SuggestedShareSerializer(serializers.Serializer[Any]):
    gpus = serializers.FloatField(help_text="On a GPU of the size that it had.")
    shared_gpu_memory_gib = serializers.IntegerField(help_text="Or this, on any GPU.")


class EfficiencySerializer(serializers.Serializer[Any]):
    utilization = serializers.FloatField(allow_null=True, help_text="The mean, in percent.")
    peak_memory_mib = serializers.FloatField(allow_null=True, help_text="On any one GPU.")
    gpu_memory_mib = serializers.IntegerField(allow_null=True, help_text="Of its smallest GPU.")
    energy_kwh = serializers.FloatField(allow_null=True)
    share = HeldShareSerializer(allow_null=True, help_text="Null unless it had a share of a GPU.")
    suggested_share = SuggestedShareSerializer(
        allow_null=True,
        help_text="Null unless it has ended, and a far smaller share would have done.",
    )
    idle = IdleSerializer(allow_null=True, help_text="Null unless it leaves GPUs idle now.")
