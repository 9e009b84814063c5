"""What a device can tell about its own memory and its random state."""

import contextlib
from collections.abc import Iterator

import psutil
import torch
from torch import Tensor

from tightfit import _torch

_HEADROOM = 0.08  # of what is free, left for fragmentation and for other programs
# cuBLAS takes its workspaces on the first step, and the allocator hands out blocks whole.
_CUDA_MARGIN_BYTES = 96 << 20
_CUDA_MARGIN_SHARE = 0.01


def total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def usable_bytes(device: torch.device, in_use_bytes: int) -> int:
    """The most that tensors can safely take, given that they take `in_use_bytes` now."""
    if device.type != "cuda":
        return in_use_bytes + int(psutil.virtual_memory().available * (1 - _HEADROOM))
    free, total = torch.cuda.mem_get_info(device)
    cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    reachable = min(cap, free + torch.cuda.memory_reserved(device))
    return in_use_bytes + int((reachable - in_use_bytes) * (1 - _HEADROOM))


def allocated_bytes(device: torch.device) -> int | None:
    """None where no allocator keeps count."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else None


def high_water_bytes(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def address(tensor: Tensor) -> int:
    """Of its first element. Each fake storage is given a stretch of made-up addresses."""
    if isinstance(tensor, _torch.FakeTensor):
        return (_torch.storage_id(tensor) << 64) + int(tensor.storage_offset()) * tensor.itemsize
    return tensor.data_ptr()


def margin_bytes(device: torch.device, step_bytes: int) -> int:
    """What the allocator may count beyond the tensors of a step that needs `step_bytes`."""
    return _CUDA_MARGIN_BYTES + int(step_bytes * _CUDA_MARGIN_SHARE) if device.type == "cuda" else 0


def random_state(device: torch.device) -> tuple[Tensor, ...]:
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return (torch.get_rng_state(), *on_device)


def set_random_state(device: torch.device, state: tuple[Tensor, ...]) -> None:
    torch.set_rng_state(state[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state[1], device)


@contextlib.contextmanager
def drawing_again(device: torch.device, state: tuple[Tensor, ...] | None) -> Iterator[None]:
    """Inside, random draws repeat those made from `state`. Afterwards it is as if none was made."""
    if state is None:
        yield
        return
    current = random_state(device)
    set_random_state(device, state)
    try:
        yield
    finally:
        set_random_state(device, current)
