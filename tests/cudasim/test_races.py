"""Each faulty program is reported, and the same program with its one missing line is not."""

import subprocess
import sys

import cudasim
import pytest
import torch

pytestmark = pytest.mark.simulator
either_way = pytest.mark.parametrize("right", [True, False])


def expect(right, *faults):
    torch.cuda.synchronize()
    assert set(cudasim.take_faults()) == (set() if right else set(faults))


def ones():
    return torch.ones(1024, device="cuda")


@pytest.fixture(autouse=True)
def quiet_card():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@pytest.fixture(params=["allocated", "registered"])
def pinned(request):
    host = torch.zeros(1024, pin_memory=request.param == "allocated")
    if request.param == "registered":
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host.is_pinned()
    yield host
    if request.param == "registered":
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(host.data_ptr()))


@either_way
def test_a_missing_wait(right):
    x, side = ones(), torch.cuda.Stream()
    cudasim.clock()  # by the clock the fill is long over, which is no guarantee
    if right:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.neg()
    expect(right, "race: aten::neg reads what aten::fill_ may still be writing")


@either_way
def test_a_wait_for_too_early_an_event(right):
    x, side = ones(), torch.cuda.Stream()
    early = torch.cuda.current_stream().record_event()
    x.neg_()
    late = torch.cuda.current_stream().record_event()
    side.wait_event(late if right else early)
    with torch.cuda.stream(side):
        x.sin()
    expect(right, "race: aten::sin reads what aten::neg_ may still be writing")


@either_way
def test_a_missing_record_stream(right):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**6)
        x.neg()
    if right:
        x.record_stream(side)
    del x
    ones()
    expect(right, "race: aten::fill_ writes what aten::neg may still be reading")


def test_shared_reads_and_separate_halves_do_not_race():
    x, (first, second) = ones(), ones().chunk(2)
    torch.cuda.synchronize()
    for half in (first, second):
        with torch.cuda.stream(torch.cuda.Stream()):
            half.add_(x[:512])
    expect(True)


@either_way
@pytest.mark.parametrize(
    ("name", "read"),
    [("copy_", torch.clone), ("neg", torch.neg), ("_local_scalar_dense", lambda host: host[3].item())],
)
def test_the_host_reads_too_early(right, pinned, name, read):
    pinned.copy_(ones(), non_blocking=True)
    if right:
        torch.cuda.current_stream().synchronize()
    read(pinned)
    assert (pinned.numpy() == 1).all() == right
    expect(right, f"race: the host's aten::{name} reads what a copy to the host may still be writing")


@either_way
def test_the_host_overwrites_too_early(right, pinned):
    pinned.cuda(non_blocking=True)
    pinned.neg()  # both may read at once
    if right:
        torch.cuda.current_stream().record_event().synchronize()
    pinned.fill_(2)
    expect(right, "race: the host's aten::fill_ writes what a copy to the device may still be reading")


@either_way
def test_unpinning_during_a_copy(right):
    host, runtime = torch.zeros(1024), torch.cuda.cudart()
    runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    host.copy_(ones(), non_blocking=True)
    if right:
        torch.cuda.synchronize()
    runtime.cudaHostUnregister(host.data_ptr())
    expect(right, "race: the host's unpinning writes what a copy to the host may still be writing")


@either_way
def test_work_that_escapes_a_capture(right):
    x, side = ones(), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        capturing = torch.cuda.current_stream()
        x.sin()
        if right:
            side.wait_stream(capturing)
        with torch.cuda.stream(side):
            x.neg_()
        if right:
            capturing.wait_stream(side)
    expect(right, "escaped from a capture: aten::neg_")


@either_way
def test_a_race_between_the_branches_of_a_graph(right):
    x, side = ones(), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        capturing = torch.cuda.current_stream()
        side.wait_stream(capturing)
        with torch.cuda.stream(side):
            x.neg_()
        if right:
            capturing.wait_stream(side)
        x.sin()
        capturing.wait_stream(side)
    expect(right, "race: aten::sin reads what aten::neg_ may still be writing")


@either_way
def test_a_graph_that_outlives_its_input(right):
    x, graph = torch.ones(8 << 20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.neg_()
    if not right:
        del x
    torch.cuda.empty_cache()
    graph.replay()
    expect(right, "illegal address: aten::neg_ uses device memory that is not allocated")


FAULTY_TESTS = """
import subprocess, sys, cudasim, pytest

RACE = '''
import torch
x = torch.ones(8, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    x.neg()
'''

@pytest.mark.cuda
def test_here():
    exec(RACE)
    cudasim.counts()

@pytest.mark.cuda
def test_in_a_child():
    subprocess.run([sys.executable, "-c", RACE], check=True)

@pytest.mark.cuda
def test_after_them():
    pass
"""


def test_a_fault_fails_its_test_even_from_a_child(tmp_path, pytestconfig):
    (tmp_path / "conftest.py").write_text((pytestconfig.rootpath / "tests/conftest.py").read_text())
    (tmp_path / "test_faulty.py").write_text(FAULTY_TESTS)
    command = [sys.executable, "-m", "pytest", "-rE", "-o", "markers=cuda"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line.split()[1] for line in output.splitlines() if line.startswith("ERROR ")]
    assert errors == ["test_faulty.py::test_here", "test_faulty.py::test_in_a_child"], output
    assert "race: aten::neg reads" in output
