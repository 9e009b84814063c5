"""`triton.language` on CPU tensors. A name that is not here is torch's function of the same name."""

import builtins
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, as_tensor

from cudasim.kernels import pointers

_running = threading.local()


def programs(grid: Sequence[int]) -> Iterator[None]:
    """Steps through the grid, setting what `program_id` returns."""
    _running.grid = (*grid, 1, 1)[:3]
    for program in itertools.product(*map(range, _running.grid)):
        _running.program = program
        yield


def _cast(x: Any, dtype: torch.dtype, fp_downcast_rounding: Any = None, bitcast: bool = False) -> Tensor:
    return as_tensor(x).view(dtype) if bitcast else as_tensor(x).to(dtype)


def _range(*bounds: Any, **hints: Any) -> Iterator[Tensor]:
    return map(as_tensor, range(*bounds))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axis: int | None = None, keep_dims: bool = False) -> Tensor:
        return function(x, tuple(range(x.dim())) if axis is None else axis, keep_dims)

    return reduce


def _on_tuples(blocks: Any, combine: Callable[..., Any]) -> tuple[Sequence[Tensor], Callable[..., Any]]:
    parts = torch.broadcast_tensors(*blocks) if isinstance(blocks, tuple) else (blocks,)
    return parts, combine if len(parts) > 1 else lambda left, right: (combine(left, right),)


def _reduce(blocks: Any, axis: int, combine_fn: Callable[..., Any], keep_dims: bool = False) -> Any:
    """Combines the two halves until one element is left."""
    parts, combine = _on_tuples(blocks, combine_fn)
    while (size := parts[0].shape[axis]) > 1:
        halves = (part.split([size // 2, size // 2, size % 2], axis) for part in parts)
        left, right, odd = zip(*halves, strict=True)
        parts = [torch.cat(pair, axis) for pair in zip(combine(*left, *right), odd, strict=True)]
    results = tuple(part if keep_dims else part.squeeze(axis) for part in parts)
    return results if isinstance(blocks, tuple) else results[0]


def _associative_scan(blocks: Any, axis: int, combine_fn: Callable[..., Any]) -> Any:
    """Combines each element with the one before it, then with the one two before, then four."""
    parts, combine = _on_tuples(blocks, combine_fn)
    size, distance = parts[0].shape[axis], 1
    while distance < size:
        earlier = (part.narrow(axis, 0, size - distance) for part in parts)
        done, later = zip(*(part.split([distance, size - distance], axis) for part in parts), strict=True)
        parts = [torch.cat(pair, axis) for pair in zip(done, combine(*earlier, *later), strict=True)]
        distance *= 2
    return tuple(parts) if isinstance(blocks, tuple) else parts[0]


def _rand(seed: Any, offset: Tensor, *block: Any) -> Tensor:
    """Not Philox, but like it a function of the seed and the offset alone."""
    mixed = as_tensor(seed).long() * 0x2545F4914F6CDD1D + offset.long()
    for _ in range(3):
        mixed = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * 0x5851F42D4C957F2D
    return ((mixed >> 41 & 0x7FFFFF) + 0.5) / (1 << 23)


def _randn(seed: Any, offset: Tensor, *block: Any) -> Tensor:
    return torch.special.ndtri(_rand(seed, offset))


def _dot(left: Tensor, right: Tensor, acc: Tensor | float = 0.0, **hints: Any) -> Tensor:
    return left.float() @ right.float() + acc


def _device_assert(condition: Any, message: str = "") -> None:
    if not as_tensor(condition).all():
        raise IndexError(message)


def _sort_with_index(
    x: Tensor, index: Tensor, count: Any, dim: int, stable: bool = False, descending: bool = False
) -> tuple[Tensor, Tensor]:
    """Elements past `count` are padding, and stay at the end."""
    x, index = torch.broadcast_tensors(x, index)
    count = x.shape[-1] if count is None else int(count)
    order = x[..., :count].argsort(dim=-1, stable=True, descending=descending)
    return tuple(torch.cat([t.gather(-1, order), t[..., count:]], -1) for t in (x, index))


def _extreme(with_nan: Callable[..., Tensor], without_nan: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def choose(left: Any, right: Any, propagate_nan: Any = None) -> Tensor:
        keeps_nan = getattr(propagate_nan, "name", "") == "ALL"
        return (with_nan if keeps_nan else without_nan)(as_tensor(left), as_tensor(right))

    return choose


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


NAMES: dict[str, Any] = {
    "int1": torch.bool,
    # Signed types serve for offsets, and the CPU has few operators for the unsigned ones.
    "uint32": torch.int64,
    "uint64": torch.int64,
    "constexpr": lambda value: value,
    "program_id": lambda axis: as_tensor(_running.program[axis]),
    "num_programs": lambda axis: as_tensor(_running.grid[axis]),
    "load": pointers.load,
    "store": pointers.store,
    "atomic_add": pointers.atomic_add,
    "arange": lambda start, end: torch.arange(start, end, dtype=torch.int32),
    "range": _range,
    "static_range": builtins.range,
    "full": lambda shape, value, dtype: as_tensor(value, dtype=dtype).expand(shape),
    "zeros": lambda shape, dtype: torch.zeros(shape, dtype=dtype),
    "broadcast": torch.broadcast_tensors,
    "broadcast_to": lambda x, shape: as_tensor(x).expand(shape),
    "expand_dims": torch.unsqueeze,
    "reshape": torch.reshape,
    "permute": torch.permute,
    "trans": torch.t,
    "cast": _cast,
    "where": lambda condition, left, right: torch.where(as_tensor(condition).bool(), left, right),
    "maximum": _extreme(torch.maximum, torch.fmax),
    "minimum": _extreme(torch.minimum, torch.fmin),
    "cdiv": lambda left, right: (left + right - 1) // right,
    "fma": lambda left, right, addend: left * right + addend,
    "sqrt_rn": lambda x: as_tensor(x).sqrt(),
    "div_rn": torch.div,
    "mul_rn": torch.mul,
    "nearbyint": torch.round,
    "llrint": lambda x: x.round().long(),
    "dot": _dot,
    "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "argmax": _reduction(torch.argmax),
    "argmin": _reduction(torch.argmin),
    "cumsum": lambda x, axis=0: x.cumsum(axis),
    "reduce": _reduce,
    "associative_scan": _associative_scan,
    "rand": _rand,
    "randn": _randn,
    "device_assert": _device_assert,
    "static_assert": _nothing,
    "assume": _nothing,
    "debug_barrier": _nothing,
    "multiple_of": lambda x, values: x,
    "max_contiguous": lambda x, values: x,
}

# Inductor's helpers are Triton source too. These use what the above lacks, or would be slow as written.
HELPERS: dict[str, Any] = {
    "is_floating": lambda x: as_tensor(x).is_floating_point(),
    "div_floor_integer": lambda left, right: left // right,
    "remainder_integer": lambda left, right: left % right,
    "max2": torch.amax,
    "min2": torch.amin,
    "any": torch.any,
    "sort_with_index": _sort_with_index,
    "rand4x": _rand,
    "randn4x": _randn,
    "randint64": lambda seed, offset, low, high: (_rand(seed, offset).double() * (high - low)).long() + low,
}


def named(name: str) -> Any:
    if name in NAMES:
        return NAMES[name]
    found = getattr(torch, name)
    return (lambda *args: found(*map(as_tensor, args))) if callable(found) else found
