"""A simulated GPU for torch's real CUDA build. docs/simulator.md is the manual.

`tools/cudasim/run` switches it on. This package holds its instruments, which only work there.
Importing it and calling `active()` is harmless anywhere.
"""

from cudasim.instruments import (
    Clock,
    card_memory,
    clock,
    counts,
    faults,
    occupying,
    peak_pinned_bytes,
    pinned_bytes,
    reset_clock,
    reset_peak_pinned_bytes,
    skipping_values,
)
from cudasim.log import logging_faults, take_faults
from cudasim.native import active

__all__ = [
    "Clock",
    "active",
    "card_memory",
    "clock",
    "counts",
    "faults",
    "logging_faults",
    "occupying",
    "peak_pinned_bytes",
    "pinned_bytes",
    "reset_clock",
    "reset_peak_pinned_bytes",
    "skipping_values",
    "take_faults",
]
