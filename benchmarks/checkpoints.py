"""Time and weigh `tightfit.save` and `load` beside raw I/O, `torch.save` and torch.distributed.checkpoint.

    python benchmarks/checkpoints.py [--folder DISK] [--device cuda] [speed] [memory] [scaling]

Contenders take turns, so that a noisy machine slows them all alike, and every load is compared with what
was saved. Every save ends with its data on the disk. Linux only.
"""

import argparse
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import tightfit

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))
from peak import peak_growth

MIB = 1 << 20


def weights(device):
    """1 GiB in a transformer's proportions: an embedding, and 14 layers of matrices and norms."""
    shapes = {"embedding": (32768, 1024)}
    for layer in range(14):
        shapes |= {f"{layer}.{name}": (1024, 1024) for name in ("q", "k", "v", "o")}
        shapes |= {f"{layer}.{name}": (4096, 1024) for name in ("gate", "up", "down")}
        shapes |= {f"{layer}.norm{number}": (1024,) for number in range(2)}
    return {name: torch.rand(shape, device=device) for name, shape in shapes.items()}


def raw_save(folder, state):
    with open(folder / "raw", "wb") as file:
        for tensor in state.values():
            file.write(tensor.cpu().numpy())
        file.flush()
        os.fsync(file.fileno())


def raw_load(folder, state):
    with open(folder / "raw", "rb") as file:
        for tensor in state.values():
            host = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
            file.readinto(host.numpy())
            tensor.copy_(host)


def torch_save(folder, state):
    with open(folder / "state.pt", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def torch_load(folder, state):
    for name, tensor in torch.load(folder / "state.pt").items():
        state[name].copy_(tensor)


CONTENDERS = {
    "raw I/O": (raw_save, raw_load),
    "torch.save": (torch_save, torch_load),
    "torch.distributed.checkpoint": (
        lambda folder, state: dcp.save(state, checkpoint_id=folder),
        lambda folder, state: dcp.load(state, checkpoint_id=folder),
    ),
    "tightfit": (tightfit.save, tightfit.load),
    'tightfit, MaxShardSize("100MB")': (
        partial(tightfit.save, policy=tightfit.MaxShardSize("100MB")),
        tightfit.load,
    ),
}


def seconds(work, *args, **kwargs):
    gc.collect()
    start = time.perf_counter()
    work(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    parent = os.open(folder.parent, os.O_RDONLY)
    os.fsync(parent)  # so that the next contender does not pay for this removal
    os.close(parent)
    return folder


def evict(folder):
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def checked_load(measure, load, folder, into, expected):
    for tensor in into.values():
        tensor.zero_()
    figure = measure(partial(load, folder, into))
    if not all(torch.equal(into[name], tensor) for name, tensor in expected.items()):
        raise SystemExit("a load did not give back what was saved")
    return figure


def table(heading, rows):
    print(f"| {' | '.join(heading)} |\n|---|{'--:|' * (len(heading) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def beside(times, base):
    """The median time, and the median of each round's ratio to `base`."""
    ratios = [ours / theirs for ours, theirs in zip(times, base, strict=True)]
    return f"{statistics.median(times):.3f} s ({statistics.median(ratios):.2f})"


def speed(folder, options):
    state, into = weights(options.device), weights(options.device)
    times = defaultdict(list)
    names = list(CONTENDERS)
    for turn in range(options.rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            save, load = CONTENDERS[name]
            # Untimed. A virtual machine may take seconds to find fresh memory for the page cache, and that
            # would fall on whoever follows a contender that used little of it.
            save(emptied(folder), state)
            times[name, "save"].append(seconds(save, emptied(folder), state))
            evict(folder)
            for cache in ("cold", "warm"):
                times[name, cache].append(checked_load(seconds, load, folder, into, state))
    columns = ("save", "warm", "cold")
    table(
        ["1 GiB (ratio to raw I/O)", "Save", "Load, cached", "Load, not cached"],
        [[name, *(beside(times[name, c], times["raw I/O", c]) for c in columns)] for name in names],
    )
    stalls(folder, state, into, options.rounds)


def stalls(folder, state, into, rounds):
    pinned = not next(iter(state.values())).is_cpu
    host = {name: torch.zeros(tensor.shape, pin_memory=pinned) for name, tensor in state.items()}

    def copy():
        for name, tensor in state.items():
            host[name].copy_(tensor, non_blocking=True)

    def stall():
        handles = []
        taken = seconds(lambda: handles.append(tightfit.save(folder, state, background=True)))
        handles[0].wait()
        return taken

    emptied(folder)
    first = stall()
    copies, later = zip(*((seconds(copy), stall()) for _ in range(rounds)), strict=True)
    checked_load(seconds, tightfit.load, folder, into, state)
    table(
        ["1 GiB (ratio to the copy)", "Stall"],
        [
            ["a copy into existing host memory", beside(copies, copies)],
            ["background save", beside(later, copies)],
            ["the first one, which allocates the buffer", beside([first], [statistics.median(copies)])],
        ],
    )


def memory(folder, options):
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # The witness needs this setting, which would spoil the timings.
        command = [sys.executable, __file__, "memory", "--folder", folder.parent, "--device", options.device]
        subprocess.run(command, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}, check=True)
        return
    state, into = weights(options.device), weights(options.device)
    rows = []
    for name, (save, load) in CONTENDERS.items():
        saving = peak_growth(partial(save, emptied(folder), state))
        loading = checked_load(peak_growth, load, folder, into, state)
        rows.append([name, f"{saving / MIB:.0f} MiB", f"{loading / MIB:.0f} MiB"])
    table(["1 GiB, extra host memory", "Save", "Load"], rows)


def scaling(folder, options):
    rows = []
    for count in (1_000, 10_000, 100_000):
        model, other = (
            nn.ModuleList(nn.Linear(4, 4, device=options.device) for _ in range(count // 2)) for _ in range(2)
        )
        saves = [seconds(tightfit.save, emptied(folder), {"model": model}) for _ in range(3)]
        loads = [seconds(tightfit.load, folder, {"model": other}) for _ in range(3)]
        if not all(map(torch.equal, model.parameters(), other.parameters())):
            raise SystemExit("a load did not give back what was saved")
        medians = map(statistics.median, (saves, loads))
        rows.append([f"{count:,}", *(f"{t:.2f} s ({t / count * 1e6:.0f} µs each)" for t in medians)])
    table(["Tensors in a module", "Save", "Load"], rows)


def main():
    parts = {part.__name__: part for part in (speed, memory, scaling)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--folder", help="a folder on the disk to measure; default: the temporary folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory(dir=options.folder) as parent:
        for name in options.parts or parts:
            parts[name](Path(parent) / "checkpoint", options)


if __name__ == "__main__":
    main()
