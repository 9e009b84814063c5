"""The CPU as a device."""

import timeit
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tightfit.device import host
from tightfit.device.backend import Backend, Capacity
from tightfit.device.rates import Rates

_HEADROOM = 0.08  # of what is free, left for malloc and for other programs


class Cpu(Backend):
    """The backend for training on the CPU, whose memory is the process's own."""

    fits = True
    is_host = True
    compiles = False
    out_of_memory = "DefaultCPUAllocator: can't allocate memory"
    nominal_rates = Rates(100, 100, 6, 3_000, mapped_bytes=32 << 20)

    @cached_property
    def rates(self) -> Rates:
        """Times one matrix product, which takes under 1 MiB."""
        side = 288
        left, right, product = torch.ones(3, side, side, dtype=torch.float32, device="cpu")
        seconds = min(timeit.repeat(lambda: torch.mm(left, right, out=product), number=1, repeat=20))
        # One factor for all, so that the measurement moves the predicted time but not the plan.
        return self.nominal_rates.times(2 * side**3 / (seconds * 1e9) / self.nominal_rates.flops_per_ns)

    def random_state(self) -> Any:
        return torch.get_rng_state()

    def set_random_state(self, state: Any) -> None:
        torch.set_rng_state(state)

    def total_bytes(self) -> int:
        return host.total_bytes()

    def capacity(self, in_use_bytes: int) -> Capacity:
        nbytes = in_use_bytes + int(host.available_bytes() * (1 - _HEADROOM))
        return Capacity(nbytes, nbytes)

    def allocated_bytes(self) -> None:
        return None

    def high_water_bytes(self) -> None:
        return None

    def shortages(self) -> int:
        return 0

    def empty_cache(self) -> None:
        """torch keeps none here."""

    def host_buffer(self, nbytes: int) -> Tensor:
        return host.buffer_on(host.Pages(nbytes))
