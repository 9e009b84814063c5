"""Inductor's kernels and hand-written ones are computed, timed and checked for races."""

import cudasim
import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.simulator


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(scope="module")
def softmax():
    """Defined here, since torch's CPU build comes without Triton."""
    global tl, normalised
    import triton
    import triton.language as tl

    @triton.jit
    def normalised(row):
        row = tl.exp(row - tl.cast(tl.max(row, axis=0), tl.float32))
        return row / tl.sum(row)

    @triton.jit
    def kernel(source, target, width, BLOCK: tl.constexpr):
        source += tl.program_id(0) * width
        columns = tl.arange(0, BLOCK)
        row = tl.load(source + columns, mask=columns < width, other=-float("inf")).to(tl.float32)
        places = target + tl.program_id(0) * width + columns
        tl.store(places, normalised(row).cast(target.dtype.element_ty), mask=columns < width)

    def launch(x, extra_rows=0):
        y = torch.empty_like(x)
        kernel[(len(x) + extra_rows,)](
            x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]), num_warps=4
        )
        return y

    return launch


def language_model(table, ids):
    hidden = F.gelu(F.layer_norm(F.embedding(ids, table), table.shape[1:]), approximate="tanh")
    return F.cross_entropy(hidden @ table.T, ids.flip(0))


def test_inductors_forward_and_backward_are_the_cpus():
    torch.manual_seed(0)
    table, ids = torch.randn(3001, 1500).div(30), torch.randint(3001, (301,))

    def results(function, table, ids):
        loss = function(table.requires_grad_(), ids)
        return loss.cpu(), torch.autograd.grad(loss, table)[0].cpu()

    found = results(torch.compile(language_model), table.cuda(), ids.cuda())
    torch.testing.assert_close(found, results(language_model, table, ids))


def test_inductors_scans_sorts_and_tiles_at_changing_sizes():
    def assorted(x):
        return x.cumsum(1), x.argmax(1), x[:, :8].sort(1), (x > 2).any(1), (x.T + 1).contiguous(), x.var(0)

    compiled = torch.compile(assorted)
    for rows in (70, 33):
        x = torch.randn(rows, 50)
        torch.testing.assert_close(compiled(x.cuda()), assorted(x), check_device=False)


def test_inductors_kernels_are_timed_by_their_bytes_and_checked_for_races():
    fused = torch.compile(lambda x: x.sin().cos() * 2)
    with cudasim.skipping_values(1024):
        x = torch.empty(1 << 28, device="cuda")
        fused(x)
        seconds = []
        for work in (fused, torch.neg):
            cudasim.reset_clock()
            work(x)
            seconds.append(cudasim.clock().busy)
        assert seconds[0] == pytest.approx(seconds[1], rel=0.01)
        torch.cuda.synchronize()
        x.zero_()
        with torch.cuda.stream(torch.cuda.Stream()):
            fused(x)
    torch.cuda.synchronize()
    (fault,) = cudasim.take_faults()
    assert fault.startswith("race: triton_poi_fused") and "reads what aten::zero_" in fault


@pytest.mark.parametrize("compiles", [False, True])
def test_triton_compiles_only_when_asked(compiles, softmax, monkeypatch, tmp_path):
    from torch._inductor.utils import fresh_cache

    monkeypatch.setenv("CUDASIM_COMPILE_TRITON", str(int(compiles)))
    x = torch.randn(5, 20)
    with fresh_cache(dir=tmp_path, delete=False):
        found = torch.compile(lambda x: x.relu().sum(1))(x.cuda()), softmax(x.cuda())
    torch.testing.assert_close(found, (x.relu().sum(1), x.softmax(1)), check_device=False)
    assert len(list(tmp_path.rglob("*.cubin"))) == (2 if compiles else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_handwritten_kernel_is_computed_also_in_a_graph(softmax, dtype):
    x, graph = torch.zeros(7, 100, device="cuda", dtype=dtype), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = softmax(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close((y, softmax(x)), (x.softmax(1),) * 2)


def test_a_handwritten_kernel_is_timed_and_checked_for_races(softmax):
    side = torch.cuda.Stream()
    with cudasim.skipping_values(1024):
        x = torch.empty(1 << 16, 4096, device="cuda")
        torch.cuda.synchronize()
        cudasim.reset_clock()
        y = softmax(x)
        with torch.cuda.stream(side):
            x.neg()
            neg_seconds = cudasim.clock().busy
        assert cudasim.clock().busy == pytest.approx(neg_seconds, rel=0.01)
        with torch.cuda.stream(side):
            y.sin()
    torch.cuda.synchronize()
    assert set(cudasim.take_faults()) == {"race: aten::sin reads what kernel may still be writing"}


def test_a_kernel_that_leaves_its_buffer_is_reported(softmax):
    softmax(torch.zeros(2, 8, device="cuda"), extra_rows=1)
    (fault,) = cudasim.take_faults()
    assert fault.startswith("illegal address: kernel")
