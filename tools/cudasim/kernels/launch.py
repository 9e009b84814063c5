"""Hands a Triton kernel to the runtime: what it touches, what it costs, and how to compute it."""

import ctypes
import itertools
import math
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cudasim import native
from cudasim.kernels import language
from cudasim.kernels.pointers import Pointer
from cudasim.kernels.source import function_of, translated
from cudasim.kernels.uses import uses_of
from cudasim.references import untraced

# The grid, and the constant arguments that go with it.
Layout = tuple[Sequence[int], dict[str, Any]]


@dataclass(frozen=True)
class _Memory:
    """A tensor argument. Like a real kernel's pointer, it does not keep the tensor alive."""

    address: int
    nbytes: int
    dtype: torch.dtype

    def pointer(self) -> Pointer:
        if not self.nbytes:
            return Pointer(torch.empty(0, dtype=self.dtype))
        values = (ctypes.c_char * self.nbytes).from_address(native.runtime().sim_backing(self.address))
        return Pointer(torch.frombuffer(values, dtype=self.dtype))


@dataclass(frozen=True)
class _Launch:
    kernel: Any
    arguments: dict[str, Any]
    layout: Layout
    captured: bool


_launches: dict[int, _Launch] = {}
_tickets = itertools.count()


def compiles() -> bool:
    return os.environ.get("CUDASIM_COMPILE_TRITON") == "1"


@contextmanager
def muted() -> Iterator[None]:
    before = native.runtime().sim_mute(True)
    try:
        yield
    finally:
        native.runtime().sim_mute(before)


def _argument(value: Any, is_constant: bool) -> Any:
    if isinstance(value, _Memory):
        return value.pointer()
    if is_constant or not isinstance(value, int | float):
        return translated(value)
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _interpret(launch: _Launch) -> None:
    grid, constants = launch.layout
    given = constants | launch.arguments
    arguments = {p.name: _argument(given[p.name], p.is_constexpr) for p in launch.kernel.params}
    function = function_of(launch.kernel)
    for _ in language.programs(grid):
        function(**arguments)


@native.Compute
@untraced
def _compute(ticket: int) -> None:
    launch = _launches[ticket]
    if not launch.captured:
        del _launches[ticket]
    try:
        _interpret(launch)
    except Exception as error:  # it cannot pass through the runtime's C++
        traceback.print_exc()
        kind = "illegal address" if isinstance(error, IndexError) else "unsimulated"
        native.runtime().sim_fault(f"{kind}: {launch.kernel.__name__}: {error!r}".encode())


def _covered_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _memory_of(tensor: Tensor) -> _Memory:
    rest = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    return _Memory(tensor.data_ptr(), rest - rest % tensor.itemsize, tensor.dtype)


def launch(
    kernel: Any,
    arguments: dict[str, Any],
    layout: Callable[[], Layout],
    stream: int,
    elements: float = math.inf,
) -> None:
    """`elements` bounds what one load or store moves, so that a lookup is not charged for its whole table."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    uses, limit = uses_of(kernel), native.runtime().sim_largest_value()
    accesses, traffic, skipped = [], 0.0, False
    for name, tensor in tensors.items():
        covered = _covered_bytes(tensor)
        if covered:
            accesses.append((tensor.data_ptr(), covered, name in uses.stores))
        for times in filter(None, (uses.loads[name], uses.stores[name])):
            traffic += min(covered, tensor.nbytes, times * elements * tensor.itemsize)
        skipped |= tensor.nbytes > limit and (tensor.is_floating_point() or tensor.dtype == torch.uint8)
    ticket = next(_tickets)
    if not skipped:
        kept = arguments | {name: _memory_of(tensor) for name, tensor in tensors.items()}
        _launches[ticket] = _Launch(kernel, kept, layout(), torch.cuda.is_current_stream_capturing())
    table = (native.Access * len(accesses))(*accesses)
    compute = native.Compute() if skipped else _compute
    native.aten().sim_launch(stream, kernel.__name__.encode(), table, len(table), traffic, compute, ticket)
