"""Host buffers that are used again. The simulator counts pinned bytes, and reports copies that race."""

import cudasim
import pytest
import torch

import tightfit
from tightfit.device.buffers import borrowed
from tightfit.device.fingerprints import Flags

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.cuda)], ids=str)
def test_a_buffer_has_one_borrower_at_a_time_and_is_used_again(device):
    with torch.inference_mode(), borrowed(100, device) as first, borrowed(100, device) as second:
        assert first.data_ptr() != second.data_ptr()
    with borrowed(100, device) as third:
        assert third is first or third is second
        assert third.fill_(1).is_pinned() == (device == GPU)


@pytest.mark.simulator
def test_saves_and_loads_pin_a_few_buffers_once(tmp_path):
    state = {str(index): torch.full((50,), index, device=GPU) for index in range(40)}
    loaded = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    torch._C._host_emptyCache()
    before = cudasim.pinned_bytes()
    for _ in range(2):
        cudasim.reset_peak_pinned_bytes()
        tightfit.save(tmp_path, state)
        tightfit.load(tmp_path, loaded)
        torch._C._host_emptyCache()  # it would take away whatever came from torch's allocator
        assert cudasim.pinned_bytes() == cudasim.peak_pinned_bytes() <= before + (6 << 20)
    assert all(torch.equal(loaded[name], state[name]) for name in state)


@pytest.mark.cuda
def test_flags_that_are_dropped_on_their_way_do_not_overwrite_later_ones():
    yes, no = torch.ones(8, dtype=torch.bool, device=GPU), torch.zeros(8, dtype=torch.bool, device=GPU)
    square = torch.ones(512, 512, device=GPU)
    torch.accelerator.synchronize()
    for _ in range(50):  # so that the copy is far behind the host
        square.expand(8, -1, -1).bmm(square.expand(8, -1, -1))
    Flags(yes)
    with torch.Stream(GPU):
        later = [Flags(no) for _ in range(8)]
    torch.accelerator.synchronize()
    assert all(flags.read(wait=True) == [False] * 8 for flags in later)
