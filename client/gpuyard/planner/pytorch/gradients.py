"""Sum each weight's gradient over every rank that holds it: its replicas, and tied stages."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed as dist

from gpuyard.planner.pytorch.stages import Part


@dataclass
class _Bucket:
    parameters: list[Any]
    group: Any  # None if no other rank holds them
    holders: int
    buffers: list[Any]  # one for each step that may be under way


class Gradients:
    """Every rank must make one, idle ones too, since all take part in making groups."""

    def __init__(
        self, parts: Sequence[Part], lanes: Sequence[Sequence[int]], staleness: int
    ) -> None:
        holders: dict[str, list[int]] = defaultdict(list)
        tensors, shared = {}, defaultdict(list)
        for part, lane in zip(parts, lanes, strict=True):
            for name, tensor in part.state.items():
                holders[name] += lane
                tensors[name] = tensor
        for name in sorted(holders):
            shared[tuple(sorted(holders[name]))].append(tensors[name])
        self._buckets = []
        for ranks, held in sorted(shared.items(), key=lambda item: item[0]):
            group = dist.new_group(list(ranks)) if len(ranks) > 1 else None
            if dist.get_rank() in ranks:
                for tensor in held if group else ():  # in case the factory's weights are unseeded
                    dist.broadcast(tensor.data, ranks[0], group)
                self._buckets += _buckets(held, group, len(ranks), staleness + 1)

    def _point_at(self, step: int) -> list[Any]:
        flats = [bucket.buffers[step % len(bucket.buffers)] for bucket in self._buckets]
        for bucket, flat in zip(self._buckets, flats, strict=True):
            views = flat.split([parameter.numel() for parameter in bucket.parameters])
            for parameter, view in zip(bucket.parameters, views, strict=True):
                parameter.grad = view.view(parameter.shape)
        return flats

    def begin(self, step: int) -> None:
        for flat in self._point_at(step):
            flat.zero_()

    def send(self, step: int, parts: int) -> list[Any]:
        """Start to average over the batch's parts. Wait for what it returns before `take`."""
        works = []
        for bucket in self._buckets:
            flat = bucket.buffers[step % len(bucket.buffers)].div_(parts)
            if bucket.group:
                works.append(dist.all_reduce(flat, group=bucket.group, async_op=True))
        return works

    def take(self, step: int, max_norm: float | None, everyone: Any) -> None:
        """Make that step's the parameters' gradients, clipped by the whole model's norm."""
        flats = self._point_at(step)
        if max_norm:
            square = torch.zeros(1, dtype=torch.float64)
            for bucket, flat in zip(self._buckets, flats, strict=True):
                square += float(torch.linalg.vector_norm(flat)) ** 2 / bucket.holders
            dist.all_reduce(square, group=everyone)
            for flat in flats:
                flat.mul_(min(max_norm / (float(square.sqrt()) + 1e-6), 1.0))


def _buckets(held: list[Any], group: Any, holders: int, copies: int) -> list[_Bucket]:
    by_type = defaultdict(list)
    for tensor in held:
        if tensor.requires_grad:
            by_type[tensor.dtype].append(tensor)
    return [
        _Bucket(own, group, holders, list(own[0].new_zeros(copies, sum(map(torch.numel, own)))))
        for own in by_type.values()
    ]
