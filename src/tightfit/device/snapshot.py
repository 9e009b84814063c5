"""Move tensors' bytes to and from host memory, wherever the tensors live."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache

import torch
from xxhash import xxh3_64

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALIGNMENT = 64
_MADV_WIPEONFORK = 18  # Python has no name for it
_FINGERPRINT_WORDS = 1 << 20


def is_flat_on_host(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are one run of host memory, in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a tensor that `is_flat_on_host`. The caller keeps the tensor alive."""
    # Tensor.numpy() would forbid resizing the storage ever after, which FSDP2 and observers do.
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def copy_values(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """`target.copy_(source)`, for the dtypes that have no strided copy kernel too."""
    if target.dtype == source.dtype and not (source.is_complex() or source.is_neg() or target.is_neg()):
        words = _WORDS[source.dtype.itemsize]
        target, source = target.view(words), source.view(words)
    target.copy_(source, non_blocking=non_blocking)


def staging_buffer(nbytes: int, device: torch.device) -> torch.Tensor:
    """Return host bytes through which to copy to or from `device`."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def settle(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for all queued work on the tensors' devices: other threads use other streams."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def fingerprint(parts: Iterable[torch.Tensor]) -> int:
    """Return a number that tells apart tensors with different bits, given in parts of a few MiB.

    A GPU's tensors are summed where they are: copying a whole model to the host on every rank, to
    learn that the copies are equal, would cost more than the save.
    """
    digest, sums = xxh3_64(), []
    for part in parts:
        if not is_flat_on_host(part):
            part, strided = torch.empty(part.shape, dtype=part.dtype, device=part.device), part
            copy_values(part, strided)
        if part.is_cpu:
            digest.update(bytes_of(part))
        else:
            sums.extend(weighted_sums(part))
    if sums:
        on_host = torch.stack(sums).cpu()
        digest.update(bytes_of(on_host))
    return digest.intdigest()


def weighted_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Hash a contiguous tensor on its device: sums of its words times random numbers, modulo 2**64."""
    words = tensor.view(-1).view(_WORDS[min(4, tensor.dtype.itemsize)])
    weights = _weights(tensor.device.type == "cuda").to(tensor.device, non_blocking=True)
    return [(run * weights[: len(run)]).sum() for run in words.split(_FINGERPRINT_WORDS)]


@cache
def _weights(pinned: bool) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(2**62, (_FINGERPRINT_WORDS,), generator=generator, device="cpu") * 2 + 1
    return weights.pin_memory() if pinned else weights


class Snapshots:
    """Copies of tensors in one host buffer, which the next snapshot reuses."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._pinned = False

    @torch.inference_mode()
    def take(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return contiguous host copies of `tensors`, valid until the next call."""
        sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]
        buffer = self._reserve(sum(sizes), pinned=any(tensor.is_cuda for tensor in tensors))
        copies, start = [], 0
        for tensor, size in zip(tensors, sizes, strict=True):
            copy = buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copy_values(copy, tensor, non_blocking=tensor.is_cuda)
            copies.append(copy)
            start += size
        settle(tensors)
        return copies

    def _reserve(self, nbytes: int, pinned: bool) -> torch.Tensor:
        if self._buffer is None or len(self._buffer) < nbytes or pinned > self._pinned:
            self._buffer = None  # never hold the old and the new at once
            self._buffer, self._pinned = _host_buffer(max(nbytes, 1), pinned), pinned
        return self._buffer


def _host_buffer(nbytes: int, pinned: bool) -> torch.Tensor:
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Huge pages shorten the first copy. And if a data loader's forked workers inherited the
        # buffer, the next snapshot would copy every page twice and the workers would keep the old ones.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):  # both are hints, which not every kernel takes
                memory.madvise(advice)
    buffer = torch.frombuffer(memory, dtype=torch.uint8)
    if pinned:
        # torch's pinned allocator rounds up to a power of two, which could nearly double a snapshot.
        runtime, address = torch.cuda.cudart(), buffer.data_ptr()
        portable = 1
        torch.cuda.check_error(int(runtime.cudaHostRegister(address, nbytes, portable)))
        # The finalizer holds `memory`, so that it is unmapped only after it is unpinned.
        weakref.finalize(buffer, lambda _: runtime.cudaHostUnregister(address), memory).atexit = False
    return buffer
