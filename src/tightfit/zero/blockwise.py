"""Foresees the state of bitsandbytes' optimizers, which keep most of it in blocks of 8-bit numbers.

The optimizer's own `init_state` runs on a parameter that has no data. So the sizes of blocks, and which
tensors stay in 32 bits, are those of the installed release.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tightfit.device.backends import is_host

_LEAST_PAGED = 100_000  # elements; a paged optimizer keeps smaller state as ordinary tensors


def is_blockwise(optimizer: Optimizer) -> bool:
    """Only bitsandbytes' own classes count, since a subclass may have changed anything."""
    return type(optimizer).__module__.startswith("bitsandbytes.optim.") and isinstance(
        optimizer, sys.modules["bitsandbytes.optim.optimizer"].Optimizer8bit
    )


class BlockwiseForecast:
    """The bytes of state that one of bitsandbytes' optimizers will make."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._sizes: dict[tuple[Any, ...], dict[str, int]] = {}

    def unshared_bytes(self, group: dict[str, Any], shape: tuple[int, ...]) -> int:
        """For a part of a sharded parameter, which is counted with code books of its own."""
        return sum(self._state(group, shape, vars(self._optimizer.args)).values())

    def device_bytes(self, params: set[int]) -> int:
        """For the parameters with these ids. They share their code books, and paged state is left out."""
        total, books = 0, {}
        for group, param, config in self._configured(params):
            is_paged = self._optimizer.is_paged and not is_host(param.device)
            for name, nbytes in self._state(group, param.shape, config).items():
                if name.startswith("qmap"):
                    books[name] = nbytes
                elif not (is_paged and name.startswith("state") and param.numel() >= _LEAST_PAGED):
                    total += nbytes
        return total + sum(books.values())

    def _configured(self, params: set[int]) -> Iterator[tuple[dict[str, Any], Tensor, dict[str, Any]]]:
        """Settings that are registered for a module, such as an embedding, begin with the first step."""
        optimizer = self._optimizer
        registered = optimizer.mng.module_weight_config_triple
        coming = {id(getattr(module, name)): config for module, name, config in registered}
        for group_index, group in enumerate(optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                if id(param) in params:
                    config = optimizer.get_config(group_index, index, group)
                    yield group, param, {**config, **coming.get(id(param), {})}

    def _state(self, group: dict[str, Any], shape: tuple[int, ...], config: dict[str, Any]) -> dict[str, int]:
        key = (tuple(shape), *(config[name] for name in ("optim_bits", "min_8bit_size", "max_unorm")))
        if key not in self._sizes:
            twin: Any = object.__new__(type(self._optimizer))
            vars(twin).update(vars(self._optimizer), state=defaultdict(dict), is_paged=False)
            twin.name2qmap, twin.get_config = dict(twin.name2qmap), lambda *_: config
            param = torch.empty(shape, device="meta")
            twin.init_state(group, param, 0, 0)
            state = twin.state[param].items()
            self._sizes[key] = {name: value.nbytes for name, value in state if isinstance(value, Tensor)}
        return self._sizes[key]
