"""What a researcher's factory returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuyard.planner.errors import require


@dataclass(frozen=True, kw_only=True)
class Training:
    """A model, and how to train it on one GPU.

    A sample is `(input, ..., target)` where there is a `loss`. Without one, the model takes the
    whole sample, a tuple or a dict, and returns its loss, or an object with a `loss`.
    """

    model: Any
    data: Any = None  # a map-style Dataset, or a function that makes one
    example: Any = None  # one batch; it stands in for `data` in profiling
    loss: Callable[[Any, Any], Any] | None = None  # of (output, target): the mean over the batch
    optimizer: Callable[[list[Any]], Any] | None = None  # from parameters; default: AdamW
    batch_size: int | None = None  # over all GPUs
    lr_factor: Callable[[int], float] | None = None  # from the step, as LambdaLR takes it
    max_grad_norm: float | None = None


def load_weights(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """A checkpoint, or the latest in a folder of them, for `model.load_state_dict`."""
    require("torch", "Reading a checkpoint")
    from gpuyard.planner.pytorch import checkpoints

    return checkpoints.weights(folder)
