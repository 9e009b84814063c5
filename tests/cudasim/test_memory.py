"""The card's memory, pinned memory, and what both cost the host."""

import os
import subprocess
import sys

import cudasim
import psutil
import pytest
import torch

pytestmark = pytest.mark.simulator
MiB, GiB = 2**20, 2**30


def take(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def resident_bytes():
    return psutil.Process().memory_info().rss


def run(script, **settings):
    return subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )


def test_running_out():
    with cudasim.card_memory(4 * GiB):
        assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties().total_memory == 4 * GiB
        with pytest.raises(torch.OutOfMemoryError, match=r"total capacity of 4\.00 GiB"):
            take(4 * GiB)
        with cudasim.occupying(free_bytes() - 100 * MiB), pytest.raises(torch.OutOfMemoryError):
            take(GiB)
        take(GiB)
        with pytest.raises(ValueError, match="are free"), cudasim.occupying(4 * GiB):
            pass
    take(5 * GiB)


# In a process of its own, since the allocator's settings and segments would outlast the test.
EXPANDABLE = """
import cudasim, psutil, torch
MiB = 2**20
ones = lambda mib: torch.ones(mib * MiB, dtype=torch.uint8, device="cuda")
resident = lambda: psutil.Process().memory_info().rss

def serves_after_fragmenting():
    ones(400)
    parts = [ones(100) for _ in range(4)]
    del parts[::2]
    try:
        return bool(ones(200).all())
    except torch.OutOfMemoryError:
        return False

assert torch.cuda.mem_get_info() == (500 * MiB, 600 * MiB)
assert not serves_after_fragmenting()
torch.cuda.empty_cache()
torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
assert serves_after_fragmenting()
assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
before = resident()
torch.cuda.empty_cache()
assert torch.cuda.mem_get_info()[0] == 500 * MiB
assert resident() < before - 350 * MiB
try:
    ones(510)
except torch.OutOfMemoryError:
    print("ran out", ones(480)[-1].item(), cudasim.faults(cudasim.counts()))
"""


def test_expandable_segments_switched_on_in_a_running_process():
    result = run(EXPANDABLE, CUDASIM_MIB="600", CUDASIM_CONTEXT_MIB="100", PYTORCH_ALLOC_CONF="")
    assert result.stdout == "ran out 1 {}\n", result.stderr


def test_skipped_values_cost_the_host_nothing():
    before = resident_bytes()
    with cudasim.skipping_values(1 << 16):
        x = torch.randn(GiB, device="cuda").relu()
        torch.empty(GiB, pin_memory=True).copy_(x).cuda()
    assert resident_bytes() < before + 50 * MiB
    counts = cudasim.counts()
    assert counts["KiB to the host"] == counts["KiB to the device"] == 4 * MiB


def test_pinned_bytes_and_their_peak():
    host, runtime = torch.empty(3 * MiB, dtype=torch.uint8), torch.cuda.cudart()
    before = cudasim.pinned_bytes()
    cudasim.reset_peak_pinned_bytes()
    runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    assert cudasim.pinned_bytes() == before + 3 * MiB
    runtime.cudaHostUnregister(host.data_ptr())
    assert (cudasim.pinned_bytes(), cudasim.peak_pinned_bytes()) == (before, before + 3 * MiB)
    cudasim.reset_peak_pinned_bytes()
    assert cudasim.peak_pinned_bytes() == before


TWO_CARDS = """
import torch
card = torch.cuda.get_device_properties(1)
x = torch.arange(4.0, device="cuda:0").to("cuda:1")
print(card.name, card.total_memory >> 30, card.major, card.minor, card.memory_bus_width, x.sum())
"""


def test_settings_choose_the_cards():
    result = run(TWO_CARDS, CUDASIM_CARD="rtx4090", CUDASIM_DEVICES="2", CUDASIM_MIB="")
    assert result.stdout == "Simulated RTX 4090 24 8 9 384 tensor(6., device='cuda:1')\n", result.stderr


@pytest.mark.parametrize(("name", "value"), [("CUDASIM_CARD", "h300"), ("CUDASIM_MIB", "24GiB")])
def test_a_bad_setting_is_named(name, value):
    result = run("import cudasim.native as native; native.runtime().sim_occupy(0, 1)", **{name: value})
    assert result.returncode == 2
    assert name in result.stderr and value in result.stderr
