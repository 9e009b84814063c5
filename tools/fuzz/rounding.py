"""Measures how far rounding alone can move each of a program's results.

No one tolerance serves: a sum that cancels has no correct digits, and one wide enough for that would hide
real faults elsewhere. So eager runs again with each operator's result moved by up to a unit in its last
place, as in Monte Carlo arithmetic.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fuzz.eager import eager_log
from fuzz.prelude import Log

_RUNS = 3


class _Jitter(TorchDispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = not any(returned.alias_info for returned in func._schema.returns)
        copies = func.overloadpacket.__name__ in ("clone", "_unsafe_view")
        if is_new and not copies and any(map(_is_rounded, tree_leaves(args))):
            for tensor in filter(_is_rounded, tree_leaves(result)):
                noise = torch.rand(tensor.shape, generator=self._generator, dtype=torch.float64) * 2 - 1
                tensor.copy_(tensor * (1 + noise * torch.finfo(tensor.dtype).eps))
        return result


def _is_rounded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.is_sparse


def jittered_logs(source: str) -> list[Log]:
    logs = []
    for seed in range(_RUNS):
        with _Jitter(seed):
            logs.append(eager_log(source))
    return logs
