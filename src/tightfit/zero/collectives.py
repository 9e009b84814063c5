"""Moving buckets between ranks: reduce to the owners, gather from them.

NCCL has reduce-scatter and all-gather. Gloo's are 3 to 4 times slower than its all-reduce and allocate
hidden buffers, so there a reduction is an all-to-all and a local sum, and a gather is a broadcast from
each owner. Half-precision gradients are summed in fp32 either way.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tightfit.zero.internals import all_gather_single, reduce_scatter_single
from tightfit.zero.partition import Bucket, Part, working_dtype

# A part's elements on this rank, flat. None reads as zeros, and is not written.
Locate = Callable[[Part], Tensor | None]


@dataclass(frozen=True)
class Team:
    """The ranks that train one model: state is cut within `shards`, and repeated across `replicas`."""

    device: torch.device
    shards: dist.ProcessGroup | None = None
    replicas: dist.ProcessGroup | None = None
    native: bool = False  # the backend's own reduce-scatter and all-gather are the fast way

    @property
    def rank(self) -> int:
        return 0 if self.shards is None else self.shards.rank()

    @property
    def size(self) -> int:
        return 1 if self.shards is None else self.shards.size()

    @property
    def total(self) -> int:
        """How many ranks' gradients are averaged."""
        return self.size * (1 if self.replicas is None else self.replicas.size())

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        return [group for group in (self.shards, self.replicas) if group is not None]

    def maximum_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its element-wise maximum over all ranks."""
        for group in self.groups:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor

    def any(self, flags: Iterable[object]) -> list[int]:
        """Return, for each flag, whether it is true on any rank."""
        tensor = torch.tensor([bool(flag) for flag in flags], dtype=torch.int32, device=self.device)
        return self.maximum_(tensor).tolist()

    def sum_shards_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over one copy of the state."""
        if self.shards is not None:
            dist.all_reduce(tensor, group=self.shards)
        return tensor


def form_team(group: object, device: torch.device) -> Team:
    """Return the team that `shard`'s `group` argument stands for."""
    replicas = None
    if group is None:
        if not dist.is_initialized():
            if int(os.environ.get("WORLD_SIZE", "1")) == 1:
                return Team(device)
            dist.init_process_group(dist.get_default_backend_for_device(device))
        shards = dist.group.WORLD
    elif isinstance(group, dist.ProcessGroup):
        shards = group
    elif isinstance(group, DeviceMesh):
        if group.ndim > 2:
            raise ValueError(
                f"shard: group is a mesh of {group.ndim} dimensions; "
                'pass the two to replicate and shard over, as in mesh["replicate", "shard"]'
            )
        shards = group.get_group(group.ndim - 1)
        replicas = group.get_group(0) if group.ndim == 2 else None
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"shard: rank {dist.get_rank()} is not in group; call shard only on its members")
    else:
        raise TypeError(f"shard: group must be a process group or a DeviceMesh, not a {type(group).__name__}")
    native = f"{device.type}:gloo" not in dist.get_backend_config(shards)
    shards, replicas = (each if each and each.size() > 1 else None for each in (shards, replicas))
    return Team(device, shards, replicas, native)


class Reduction:
    """One bucket's gradients on their way to their owners. The constructor copies them and starts."""

    def __init__(self, team: Team, bucket: Bucket, locate: Locate) -> None:
        self._team = team
        self._works: list[Any] = []
        self._sent: Tensor | None = None
        self._received: Tensor | None = None
        self._sum = torch.empty(
            max(bucket.sizes) if team.native and bucket.even else bucket.sizes[team.rank],
            dtype=working_dtype(bucket.dtype),
            device=team.device,
        )
        self._size = bucket.sizes[team.rank]
        if team.shards is None:
            _pack(bucket.parts[0], locate, self._sum)
        elif not team.native:
            self._exchange(bucket, locate)
        elif bucket.even:
            self._scatter(bucket, locate)
        else:
            self._reduce_to_owners(bucket, locate)

    def _exchange(self, bucket: Bucket, locate: Locate) -> None:
        team = self._team
        others = [part for rank, parts in enumerate(bucket.parts) if rank != team.rank for part in parts]
        sending, receiving = list(bucket.sizes), [self._size] * team.size
        sending[team.rank] = receiving[team.rank] = 0
        self._sent = _pack(others, locate, self._sum.new_empty(sum(sending), dtype=bucket.dtype))
        self._received = self._sent.new_empty(sum(receiving))
        self._works.append(
            dist.all_to_all_single(self._received, self._sent, receiving, sending, team.shards, async_op=True)
        )
        _pack(bucket.parts[team.rank], locate, self._sum)

    def _scatter(self, bucket: Bucket, locate: Locate) -> None:
        self._sent = self._sum.new_empty(self._team.size * len(self._sum))
        for parts, share in zip(bucket.parts, self._sent.split(len(self._sum)), strict=True):
            _pack(parts, locate, share)
        self._works.append(
            reduce_scatter_single(_real(self._sum), _real(self._sent), group=self._team.shards, async_op=True)
        )

    def _reduce_to_owners(self, bucket: Bucket, locate: Locate) -> None:
        team = self._team
        sending = list(bucket.sizes)
        sending[team.rank] = 0
        self._sent = self._sum.new_empty(sum(sending))
        for owner, (parts, share) in enumerate(zip(bucket.parts, self._sent.split(sending), strict=True)):
            if parts:
                packed = _real(_pack(parts, locate, self._sum if owner == team.rank else share))
                self._works.append(dist.reduce(packed, group=team.shards, group_dst=owner, async_op=True))

    def cross_replicas(self) -> None:
        """Finish the sum within the shard group, and start the one across replicas."""
        _wait(self._works)
        if self._received is not None:
            for row in self._received.view(self._team.size - 1, self._size):
                self._sum.add_(row)
        self._sent = self._received = None
        if self._team.replicas is not None and self._size:
            self._works.append(dist.all_reduce(self._sum, group=self._team.replicas, async_op=True))

    def mean(self) -> Tensor:
        """Return the mean over all ranks of this rank's parts, end to end. Follows `cross_replicas`."""
        _wait(self._works)
        return self._sum[: self._size].div_(self._team.total)


def reduction_bytes(team: Team, bucket: Bucket) -> int:
    """Return the size of the buffers that a `Reduction` holds beside its result."""
    own, elements = bucket.sizes[team.rank], sum(bucket.sizes)
    if team.shards is None:
        return 0
    if team.native:
        return (elements + team.size) * working_dtype(bucket.dtype).itemsize
    widened = own * 4 if working_dtype(bucket.dtype) != bucket.dtype else 0
    return (elements + (team.size - 2) * own) * bucket.dtype.itemsize + widened


class Gather:
    """One bucket's values on their way from their owners to every rank of the shard group."""

    def __init__(self, team: Team, bucket: Bucket, locate: Locate, dtype: torch.dtype) -> None:
        self._team, self._bucket = team, bucket
        self._works: list[Any] = []
        self._shares: Sequence[Tensor] = ()
        if team.shards is None:
            return
        at_once = team.native and bucket.even
        sizes = [max(bucket.sizes)] * team.size if at_once else bucket.sizes
        buffer = torch.empty(sum(sizes), dtype=dtype, device=team.device)
        self._shares = buffer.split(sizes)
        own = _pack(bucket.parts[team.rank], locate, self._shares[team.rank])
        if at_once:
            self._works.append(all_gather_single(_real(buffer), _real(own), team.shards, async_op=True))
        else:
            self._works += [
                dist.broadcast(_real(share), group=team.shards, group_src=owner, async_op=True)
                for owner, share in enumerate(self._shares)
                if len(share)
            ]

    def deliver(self, locate: Locate) -> None:
        """Wait, and copy the other ranks' parts to where `locate` says."""
        _wait(self._works)
        for owner, share in enumerate(self._shares):
            if owner != self._team.rank:
                places = _match(self._bucket.parts[owner], locate, share)
                _copy([(tensor, slot) for tensor, slot in places if tensor is not None])
        self._shares = ()


def _match(parts: Sequence[Part], locate: Locate, buffer: Tensor) -> list[tuple[Tensor | None, Tensor]]:
    """Pair each part's elements with their slot in `buffer`, and None with the padding after them."""
    sizes = [part.size for part in parts]
    slots = buffer.split([*sizes, len(buffer) - sum(sizes)])
    return list(zip([*map(locate, parts), None], slots, strict=True))


def _pack(parts: Sequence[Part], locate: Locate, buffer: Tensor) -> Tensor:
    places = _match(parts, locate, buffer)
    _copy([(slot, tensor) for tensor, slot in places if tensor is not None])
    for tensor, slot in places:
        if tensor is None:
            slot.zero_()
    return buffer


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


def _wait(works: list[Any]) -> None:
    while works:
        works.pop(0).wait()
