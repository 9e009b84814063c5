"""Inductor times some choices, such as padding a product. The clock has no noise, so one run is enough."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from cudasim.instruments import skipping_values


def _milliseconds(work: Callable[[], Any], *args: Any, **kwargs: Any) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with skipping_values(0):
        start.record()
        work()
        end.record()
    end.synchronize()
    return start.elapsed_time(end)


def install(benchmarking: ModuleType) -> None:
    benchmarking.benchmarker.benchmark_gpu = _milliseconds
