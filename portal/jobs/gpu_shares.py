"""Whether a job's other fields go with a share of one GPU."""

from collections.abc import Mapping
from typing import Any

from rest_framework.serializers import ValidationError

from portal.jobs.fields import Resources


def is_asked(values: Mapping[str, Any]) -> bool:
    return isinstance(values.get("gpus"), float) or bool(values.get("shared_gpu_memory_gib"))


def check(asked: Resources) -> None:
    if not asked.is_shared:
        return
    if asked.shared_gpu_memory_gib and asked.share:
        text = f"Ask for a share by its size ({asked.gpus} GPU) or by its memory, not by both."
        raise ValidationError({"shared_gpu_memory_gib": [text]})
    if asked.gpu_counts != (1,):
        text = "This is a part of one GPU. Leave out the number of GPUs, or this."
        raise ValidationError({"shared_gpu_memory_gib": [text]})
    if (asked.nodes or 1) > 1:
        text = f"A share is of one GPU on one node. For {asked.nodes} nodes, ask for whole GPUs."
        raise ValidationError({"nodes": [text]})
    if asked.exclusive:
        text = "Nobody could use the rest of its GPU. Ask for a whole one, or leave this out."
        raise ValidationError({"exclusive": [text]})
