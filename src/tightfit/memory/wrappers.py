"""The memory that DDP or FSDP2 takes around a fitted model, out of sight of its forward."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit._torch import fsdp
from tightfit.device.backends import is_host
from tightfit.memory.snapshot import TO_THE_END, Lifetime


@dataclass(frozen=True)
class Wrapping:
    """What a distributed wrapper adds to a model's memory."""

    weights: tuple[Tensor, ...] = ()  # that the module does not show during forward
    reserved_bytes: int = 0  # through the whole step
    lifetimes: tuple[Lifetime, ...] = ()
    gathered: frozenset[int] = frozenset()  # storages that `reserved_bytes` stands for
    leaving: frozenset[int] = frozenset()  # ids of weights whose gradients do not stay in `.grad`


def under_ddp(ddp: nn.parallel.DistributedDataParallel) -> Wrapping:
    trainable = [weight for weight in ddp.parameters() if weight.requires_grad]
    if not ddp.gradient_as_bucket_view:
        return Wrapping(reserved_bytes=sum(weight.nbytes for weight in trainable))
    # Once there is a `.grad`, it is the bucket.
    unseen = sum(weight.nbytes for weight in trainable if weight.grad is None)
    return Wrapping(reserved_bytes=unseen, leaving=frozenset(map(id, trainable)))


def under_fsdp(groups: Sequence[fsdp.ParamGroup], device: torch.device) -> Wrapping:
    """One group at a time is gathered and reduced, while the next is fetched and the last is sent."""
    # Gloo works on a copy of each collective's buffer.
    buffers = 2 if is_host(device) else 1
    reserved = sum(group.weight_bytes for group in groups if not group.reshards)
    reserved += max((group.weight_bytes for group in groups if group.reshards), default=0)
    reserved += buffers * max((group.weight_bytes for group in groups[1:]), default=0)
    sharded = tuple(weight for group in groups for weight in group.sharded)
    root, *inner = groups
    backward = sum(w.to_local().nbytes for w in sharded if w.requires_grad and w.grad is None)
    backward += sum(group.reduced_bytes for group in groups if not group.reduces)
    backward += max((g.gradient_bytes + (1 + buffers) * g.reduced_bytes for g in inner), default=0)
    # The outermost group's gradients stay until backward ends, and are reduced in its weights' room.
    last = max(0, (buffers + 1) * root.reduced_bytes - reserved)
    lifetimes = Lifetime(backward, 0, TO_THE_END), Lifetime(last, 0, 1)
    gathered = frozenset(_torch.storage_id(tensor) for group in groups for tensor in group.buffers)
    leaving = frozenset(id(weight) for group in inner for weight in group.gathered)
    return Wrapping(sharded, reserved, lifetimes, gathered, leaving)
