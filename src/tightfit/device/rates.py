"""How fast a device computes and moves data, roughly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """A device's speeds, from which the time of an operator is estimated."""

    flops_per_ns: float  # in single-precision matrix products
    half_flops_per_ns: float
    bytes_per_ns: float
    launch_ns: float
    mapped_bytes: int | None = None  # from this size on its allocator maps fresh pages; None: never

    def malloc_ns(self, nbytes: int) -> float:
        """The faults of fresh pages cost about two more passes."""
        return 2 * nbytes / self.bytes_per_ns if self.mapped_bytes and nbytes >= self.mapped_bytes else 0

    def times(self, speed: float) -> "Rates":
        return Rates(
            speed * self.flops_per_ns,
            speed * self.half_flops_per_ns,
            speed * self.bytes_per_ns,
            self.launch_ns / speed,
            self.mapped_bytes,
        )
