"""Places off the device where storages wait for backward: pinned host memory, or a file."""

import ctypes
import os
import tempfile
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor, UntypedStorage

from tightfit.device.progress import say
from tightfit.device.sizes import format_size

Wait = Callable[[], object]  # once it returns, the caller's later work follows the copy
_GRAIN_BYTES = 1 << 16
_BOUNCE_BYTES = 16 << 20


@dataclass(frozen=True)
class Extent:
    slab: int
    start: int
    nbytes: int


Move = tuple[UntypedStorage, Sequence[Extent]]


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Tier(ABC):
    """A pool that only grows. A storage may lie in several extents, so the pool never fragments."""

    bytes_per_ns: float

    def __init__(self) -> None:
        self.pool_bytes = 0
        self._free: list[Extent] = []

    def reserve(self, nbytes: int) -> None:
        """Make sure that `nbytes` are free."""
        lacking = nbytes - sum(extent.nbytes for extent in self._free)
        if lacking > 0:
            grown = self._grow(-(-lacking // _GRAIN_BYTES) * _GRAIN_BYTES)
            self.pool_bytes += sum(extent.nbytes for extent in grown)
            self.give_back(grown)

    @property
    def used_bytes(self) -> int:
        return self.pool_bytes - sum(extent.nbytes for extent in self._free)

    def take(self, nbytes: int) -> list[Extent]:
        self.reserve(nbytes)
        taken = []
        while nbytes:
            extent = self._free.pop(0)
            taken.append(Extent(extent.slab, extent.start, min(nbytes, extent.nbytes)))
            if extent.nbytes > nbytes:
                self._free.insert(0, Extent(extent.slab, extent.start + nbytes, extent.nbytes - nbytes))
            nbytes -= taken[-1].nbytes
        return taken

    def give_back(self, extents: Sequence[Extent]) -> None:
        merged: list[Extent] = []
        for extent in sorted([*self._free, *extents], key=lambda e: (e.slab, e.start)):
            if merged and (merged[-1].slab, merged[-1].start + merged[-1].nbytes) == (
                extent.slab,
                extent.start,
            ):
                merged[-1] = Extent(extent.slab, merged[-1].start, merged[-1].nbytes + extent.nbytes)
            else:
                merged.append(extent)
        self._free = merged

    @abstractmethod
    def _grow(self, nbytes: int) -> list[Extent]: ...

    @abstractmethod
    def copy(self, moves: Sequence[Move], outward: bool) -> Wait:
        """Start copying, after the work that the caller has issued so far."""


class PinnedTier(Tier):
    """Streams and events order the copies, so the host never waits for one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._backend = torch.get_device_module(device)
        with torch.accelerator.device_index(device.index):
            self._streams = {outward: self._backend.Stream() for outward in (True, False)}
        self._slabs: list[Tensor] = []
        self.bytes_per_ns = self._measure()

    def _allocate(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._device.type != "cpu")

    def _measure(self) -> float:
        say("measuring the link to host memory")
        host = self._allocate(_BOUNCE_BYTES)
        source = torch.empty_like(host, device=self._device)
        host.copy_(source)
        began = time.perf_counter_ns()
        for _ in range(4):
            host.copy_(source)
        return 4 * _BOUNCE_BYTES / (time.perf_counter_ns() - began)

    def _grow(self, nbytes: int) -> list[Extent]:
        available = psutil.virtual_memory().available
        if nbytes > available:
            raise MemoryError(
                f"fit: the plan offloads {format_size(nbytes)} more to host memory, but only "
                f"{format_size(available)} is free; pass offload=False, or a directory"
            )
        # torch rounds a pinned allocation up to a power of two, so ask only for those.
        sizes = [1 << bit for bit in reversed(range(nbytes.bit_length())) if nbytes >> bit & 1]
        first = len(self._slabs)
        self._slabs += [self._allocate(size) for size in sizes]
        return [Extent(slab, 0, size) for slab, size in enumerate(sizes, first)]

    def copy(self, moves: Sequence[Move], outward: bool) -> Wait:
        stream = self._streams[outward]
        stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(stream):
            for storage, extents in moves:
                parts = _bytes_of(storage).split([extent.nbytes for extent in extents])
                for part, extent in zip(parts, extents, strict=True):
                    host = self._slabs[extent.slab][extent.start : extent.start + extent.nbytes]
                    target, source = (host, part) if outward else (part, host)
                    target.copy_(source, non_blocking=True)
        done = self._backend.Event()
        done.record(stream)
        return lambda: self._backend.current_stream(self._device).wait_event(done)


class FileTier(Tier):
    """One file without a name, so that no other process sees it and no kill leaves it behind."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        super().__init__()
        self._directory, self._device = directory, device
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._worker = ThreadPoolExecutor(1, "tightfit-offload")
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._bounce = torch.empty(_BOUNCE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.bytes_per_ns = self._measure()

    def _measure(self) -> float:
        say("measuring writes to %s", self._directory)
        sample = torch.zeros(4 * _GRAIN_BYTES, dtype=torch.uint8, device="cpu")
        times = []
        for _ in range(8):
            began = time.perf_counter_ns()
            self._transfer(sample.data_ptr(), len(sample), 0, outward=True)
            times.append(time.perf_counter_ns() - began)
            self._file.truncate(0)
        return len(sample) / sorted(times)[len(times) // 2]

    def _grow(self, nbytes: int) -> list[Extent]:
        try:
            os.posix_fallocate(self._file.fileno(), self.pool_bytes, nbytes)
        except OSError as error:
            wanted = format_size(self.pool_bytes + nbytes)
            message = f"fit: cannot reserve {wanted} for offload in {self._directory}: {error.strerror}"
            raise OSError(error.errno, message) from error
        return [Extent(0, self.pool_bytes, nbytes)]

    def copy(self, moves: Sequence[Move], outward: bool) -> Wait:
        ready = (
            torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        )
        return self._worker.submit(self._move, moves, outward, ready).result

    def _move(self, moves: Sequence[Move], outward: bool, ready: torch.cuda.Event | None) -> None:
        if ready is not None:
            self._stream.wait_event(ready)
        for storage, extents in moves:
            offset = 0
            for extent in extents:
                if ready is None:
                    self._transfer(storage.data_ptr() + offset, extent.nbytes, extent.start, outward)
                else:
                    self._through_host(
                        _bytes_of(storage)[offset : offset + extent.nbytes], extent.start, outward
                    )
                offset += extent.nbytes

    def _through_host(self, data: Tensor, position: int, outward: bool) -> None:
        with torch.cuda.stream(self._stream):
            for part in data.split(_BOUNCE_BYTES):
                bounce = self._bounce[: len(part)]
                if outward:
                    bounce.copy_(part)
                self._transfer(bounce.data_ptr(), len(part), position, outward)
                if not outward:
                    part.copy_(bounce)
                position += len(part)

    def _transfer(self, address: int, nbytes: int, position: int, outward: bool) -> None:
        # Not through NumPy, which would leave the storage unable to change its size.
        rest = memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
        try:
            while rest:
                count = (os.pwritev if outward else os.preadv)(self._file.fileno(), [rest], position)
                if count == 0:
                    raise OSError(5, "the file ended early")
                rest, position = rest[count:], position + count
        except OSError as error:
            action = "write activations to" if outward else "read activations back from"
            raise OSError(error.errno, f"fit: cannot {action} {self._directory}: {error.strerror}") from error


def tier_for(offload: Path | bool | None, device: torch.device) -> Tier | None:
    if isinstance(offload, Path):
        return FileTier(offload, device)
    return PinnedTier(device) if offload is None and device.type == "cuda" else None
