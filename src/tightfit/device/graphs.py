"""Records work on a GPU as CUDA graphs that share one pool of memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """A backward runs on the stream of its forward, and cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _stream_on(device)
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def check(device: torch.device) -> None:
        if device.type != "cuda":
            raise ValueError(f"fit: cuda_graphs=True needs a model on a CUDA device, but it is on {device}")

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Libraries set up each stream at its first use, which a recording cannot include."""
        self.wait()
        with torch.cuda.stream(self._stream):
            yield
        self.wait()

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns what plays it, and its result, whose tensors each playing fills."""
        graph = torch.cuda.CUDAGraph()
        # A data loader's threads may go on pinning memory meanwhile.
        with (
            torch.cuda.device(self._device),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            result = work()
        return graph.replay, result

    def pool_bytes(self) -> tuple[int, int]:
        """All of the pool, and the part of it that the allocator does not count as allocated."""
        ours = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == tuple(self._pool)]
        total = sum(segment["total_size"] for segment in ours)
        return total, total - sum(segment["allocated_size"] for segment in ours)

    def wait(self) -> None:
        torch.cuda.synchronize(self._device)
