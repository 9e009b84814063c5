"""How fast a device computes and moves data, roughly."""

import timeit
from dataclasses import dataclass
from functools import cache

import torch

_MAPPED_BYTES = 32 << 20


@dataclass(frozen=True)
class Rates:
    flops_per_ns: float  # in single-precision matrix products
    half_flops_per_ns: float
    bytes_per_ns: float
    launch_ns: float

    def malloc_ns(self, nbytes: int) -> float:
        """Above a certain size malloc maps fresh pages, and their faults cost about two more passes."""
        return 2 * nbytes / self.bytes_per_ns if nbytes >= _MAPPED_BYTES else 0


def nominal_rates(device: torch.device) -> Rates:
    """Typical of the kind of device. Choices that must not vary from run to run use these."""
    return Rates(100, 100, 6, 3_000) if device.type == "cpu" else Rates(40_000, 500_000, 2_500, 8_000)


@cache
def rates_of(device: torch.device) -> Rates:
    """Takes under 1 MiB, and nothing on a GPU, where a test that small would say little."""
    nominal = nominal_rates(device)
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        tensor_flops = {7: 1_000, 8: 1_500}.get(card.major, 4_500)  # sustained, by each multiprocessor
        count = card.multi_processor_count
        return Rates(300 * count, tensor_flops * count, 19 * count, nominal.launch_ns)
    side = 288
    left, right, product = torch.ones(3, side, side, dtype=torch.float32, device="cpu")
    seconds = min(timeit.repeat(lambda: torch.mm(left, right, out=product), number=1, repeat=20))
    # One factor for all, so that the measurement moves the predicted time but not the plan.
    speed = 2 * side**3 / (seconds * 1e9) / nominal.flops_per_ns
    flops = speed * nominal.flops_per_ns
    return Rates(flops, flops, speed * nominal.bytes_per_ns, nominal.launch_ns / speed)
