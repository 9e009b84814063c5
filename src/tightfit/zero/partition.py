"""Which rank owns which elements of which parameter, and which of them travel together.

Every element has exactly one owner. The answer depends only on sizes, dtypes and order, so all ranks
reach it without talking. Parameters keep their own storage: a bucket is a plan for a buffer that exists
only while it travels.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which parameters of `dtype` are summed and stepped."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


@dataclass(frozen=True, eq=False)
class Part:
    """The elements `start` to `stop` of a parameter, counted in row-major order."""

    param: Tensor
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def whole(self) -> bool:
        return self.size == self.param.numel()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in which the wrapped optimizer sees it."""
        return tuple(self.param.shape) if self.whole else (self.size,)

    def of(self, tensor: Tensor) -> Tensor:
        """Return these elements of a tensor shaped like the parameter: a flat view, if it is contiguous."""
        return tensor.reshape(-1)[self.start : self.stop]


@dataclass(frozen=True, eq=False)
class Bucket:
    """What one collective carries. `parts[rank]` are the parts that `rank` owns."""

    dtype: torch.dtype
    parts: tuple[tuple[Part, ...], ...]

    @cached_property
    def sizes(self) -> list[int]:
        """How many elements each rank owns."""
        return [sum(part.size for part in parts) for parts in self.parts]

    @property
    def even(self) -> bool:
        """Whether padding every rank's share to the largest costs under one element a rank."""
        return max(self.sizes) * len(self.sizes) - sum(self.sizes) < len(self.sizes)


@dataclass(frozen=True, eq=False)
class Bundle:
    """Parameters whose gradients leave together: small ones in one bucket, or a large one in several."""

    params: tuple[Tensor, ...]
    buckets: tuple[Bucket, ...]


class Partition:
    """The bundles of all parameters added so far. Adding more never moves the earlier ones."""

    def __init__(self, layout: str, ranks: int, bucket_bytes: int) -> None:
        self.layout = layout
        self.bundles: list[Bundle] = []
        self._ranks = ranks
        self._bucket_bytes = bucket_bytes
        # Frozen parameters have no state yet, so they must not count against a rank's trainable load.
        self._loads = {trainable: [0] * ranks for trainable in (True, False)}

    def add(self, params: Sequence[Tensor]) -> list[Bundle]:
        """Place `params`, given in model order, and return their bundles in backward's likely order."""
        bundles = []
        for trainable, loads in self._loads.items():
            alike = [param for param in params if param.requires_grad == trainable]
            if self.layout == "slices":
                bundles += [self._slice(members) for members in self._gather(alike)]
            else:
                deal = _deal_largest_first if self.layout == "whole" else _deal_in_order
                owners = deal(alike, loads)
                bundles += [self._assign(members, owners) for members in self._gather(alike)]
        position = {param: index for index, param in enumerate(params)}
        bundles.sort(key=lambda bundle: -position[bundle.params[-1]])
        self.bundles += bundles
        return bundles

    def _gather(self, params: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
        for param in reversed(params):
            if param.nbytes > self._bucket_bytes:
                yield (param,)
                continue
            members, filled = filling.get(param.dtype, ([], 0))
            if filled + param.nbytes > self._bucket_bytes:
                yield tuple(members)
                members, filled = [], 0
            members.append(param)
            filling[param.dtype] = members, filled + param.nbytes
        yield from (tuple(members) for members, _ in filling.values())

    def _assign(self, members: tuple[Tensor, ...], owners: dict[Tensor, int]) -> Bundle:
        parts = tuple(
            tuple(Part(param, 0, param.numel()) for param in members if owners[param] == rank)
            for rank in range(self._ranks)
        )
        return Bundle(members, (Bucket(members[0].dtype, parts),))

    def _slice(self, members: tuple[Tensor, ...]) -> Bundle:
        dtype = members[0].dtype
        elements = sum(param.numel() for param in members)
        count = math.ceil(elements * dtype.itemsize / self._bucket_bytes)
        share = math.ceil(elements / (count * self._ranks))
        buckets = []
        for first in range(0, elements, share * self._ranks):
            width = min(share, math.ceil((elements - first) / self._ranks))
            starts = range(first, first + width * self._ranks, width)
            buckets.append(Bucket(dtype, tuple(_cut(members, start, start + width) for start in starts)))
        return Bundle(members, tuple(buckets))


def _cut(members: Sequence[Tensor], start: int, stop: int) -> tuple[Part, ...]:
    """Return the parts between two positions in the concatenation of `members`."""
    parts, offset = [], 0
    for param in members:
        low, high = max(start - offset, 0), min(stop - offset, param.numel())
        if low < high:
            parts.append(Part(param, low, high))
        offset += param.numel()
    return tuple(parts)


def _deal_largest_first(params: Sequence[Tensor], loads: list[int]) -> dict[Tensor, int]:
    return _deal_in_order(sorted(params, key=lambda param: -param.numel()), loads)


def _deal_in_order(params: Sequence[Tensor], loads: list[int]) -> dict[Tensor, int]:
    """Give each parameter in turn to the rank that owns the fewest elements so far."""
    owners = {}
    for param in params:
        owners[param] = lightest = loads.index(min(loads))
        loads[lightest] += param.numel()
    return owners
