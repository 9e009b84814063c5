"""The host's memory: how much of it this process may use, and buffers in it."""

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
import torch
from torch import Tensor

_OWN_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of cgroups: its folder, its files, and the cached files that the kernel can drop.
_V2 = ("", "memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_MADV_WIPEONFORK = 18  # Python has no name for it


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def available_bytes() -> int:
    """What this process can take beyond what it has."""
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups())]))


def local_ranks() -> int:
    """How many ranks share this host. A launcher may not know of all, so the largest figure counts."""
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")
    # Slurm lists the nodes' counts, as in "4(x2),3".
    told = (part.partition("(")[0] for name in names for part in os.environ.get(name, "").split(","))
    counts = [int(count) for count in told if count.isdecimal()]
    if (
        max(counts, default=1) == 1
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
    ):
        counts.append(min(torch.distributed.get_world_size(), torch.accelerator.device_count()))
    return max([1, *counts])


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the usage of each control group around this process, as a container or Slurm sets."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit, usage, cached = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        # A container sees its own group at the root, whatever its path says.
        for folder in (_MOUNT / root / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # there is no such group here, or its limit is "max"
                counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - sum(int(counts.get(name, 0)) for name in cached)
                yield int((folder / limit).read_text()), used


class Pages(mmap.mmap):
    """Host memory of an exact size, which goes back to the system with its last user."""

    def __new__(cls, nbytes: int) -> Self:
        pages = super().__new__(cls, -1, max(1, nbytes), access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            # Huge pages shorten the first copy. And if a data loader's forked workers inherited the
            # pages, each would be copied when it is next written, and the workers would keep the old ones.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):  # both are hints, which not every kernel takes
                    pages.madvise(advice)
        return pages


def buffer_on(pages: Pages) -> Tensor:
    return torch.frombuffer(pages, dtype=torch.uint8)
