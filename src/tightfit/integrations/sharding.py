"""The `sharding` argument that the integrations share: options for `shard`, checked before the job starts."""

import inspect
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from tightfit.zero.optimizer import ShardedOptimizer, shard, was_sharded

_OPTIONS = [
    name
    for name, parameter in inspect.signature(shard).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "max_grad_norm"
]


class Sharding:
    """Calls `shard` on behalf of a training library, with the settings that its user gave.

    `owner` names the class in errors, and `clipping` is its library's own setting for clipping.
    """

    def __init__(self, options: Mapping[str, Any] | None, owner: str, clipping: str) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f'{owner}: sharding must be a dict such as {{"stage": 1}}, not {options!r}')
        self._options, self._owner = dict(options or {}), owner
        self._made: list[weakref.ref[ShardedOptimizer]] = []
        for name in self._options:
            if name == "max_grad_norm":
                raise ValueError(f"{owner}: sharding cannot have max_grad_norm; set {clipping}")
            if name not in _OPTIONS:
                raise ValueError(f"{owner}: sharding has {name!r}, but takes only {', '.join(_OPTIONS)}")

    def apply(self, optimizer: Optimizer, model: nn.Module) -> ShardedOptimizer:
        if isinstance(optimizer, ShardedOptimizer):
            if self._options and weakref.ref(optimizer) not in self._made:
                raise ValueError(
                    f"{self._owner}: the optimizer is sharded already, so sharding={self._options} would "
                    "have no effect; give those options to tightfit.shard, or pass a plain optimizer"
                )
            optimizer._wake()
            return optimizer
        if was_sharded(optimizer):
            raise ValueError(
                f"{self._owner}: this {type(optimizer).__name__} was sharded before, and holds only a share "
                "of its state; build a new optimizer for each run, or pass the sharded one"
            )
        group = self._options.get("group")
        if isinstance(group, dist.ProcessGroup | DeviceMesh) and group.size() != dist.get_world_size():
            raise ValueError(
                f"{self._owner}: sharding's group has {group.size()} of the {dist.get_world_size()} ranks, "
                "but gradients must be averaged over all; to shard over fewer, pass a 2-D DeviceMesh"
            )
        sharded = shard(optimizer, model, **self._options)
        self._made.append(weakref.ref(sharded))
        return sharded

    def end(self) -> None:
        """Training is over, and whatever uses the model next expects plain gradients."""
        for optimizer in filter(None, (made() for made in self._made)):
            optimizer._rest()

    def accumulating(self, optimizer: ShardedOptimizer) -> AbstractContextManager[None]:
        """The context for a backward that no step follows.

        Stage 1 holds whole gradients anyway, so it can skip the traffic. Stage 2 would lose its saving.
        """
        return optimizer.no_sync() if self._options.get("stage") == 1 else nullcontext()
