"""Simulated times, against arithmetic on the default card's rates."""

import cudasim
import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.simulator

HALF_FLOPS, ATTENTION_FLOPS, SINGLE_FLOPS = 240e12, 170e12, 17e12
MEMORY_RATE, LINK_RATE, DUPLEX_RATE = 1200e9, 25e9, 21e9
SIDE, COPY_BYTES = 16384, 1 << 29
PRODUCT_SECONDS, COPY_SECONDS = 2 * SIDE**3 / HALF_FLOPS, COPY_BYTES / LINK_RATE


def near(seconds):
    return pytest.approx(seconds, rel=0.005)


@pytest.fixture(autouse=True)
def without_values():
    if "A100" not in torch.cuda.get_device_name():
        pytest.skip("has the default card's rates")
    with cudasim.skipping_values(1024):
        yield


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def product(dtype=torch.bfloat16):
    matrix = empty(SIDE, SIDE, dtype=dtype)
    return lambda: matrix @ matrix


def copy(outward, stream=None):
    host, device = torch.empty(COPY_BYTES // 2, dtype=torch.bfloat16, pin_memory=True), empty(COPY_BYTES // 2)

    def start():
        with torch.cuda.stream(stream):
            (host if outward else device).copy_(device if outward else host, non_blocking=True)

    return start


def timed(*steps):
    torch.cuda.synchronize()
    cudasim.reset_clock()
    for step in steps:
        step()
    torch.cuda.synchronize()
    return cudasim.clock()


def test_a_product_takes_its_arithmetic_at_its_types_rate():
    assert timed(product()).elapsed == near(PRODUCT_SECONDS)
    assert timed(product(torch.float32)).elapsed == near(2 * SIDE**3 / SINGLE_FLOPS)


def test_other_kernels_take_their_bytes():
    x = empty(1 << 30)
    assert timed(x.neg).busy == near(2 * x.nbytes / MEMORY_RATE)
    assert timed(x.zero_).busy == near(x.nbytes / MEMORY_RATE)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    x = empty(4, 32, 4096, 64).requires_grad_()
    flops = 4 * x.numel() * 4096 / (2 if causal else 1)
    assert timed(lambda: F.scaled_dot_product_attention(x, x, x, is_causal=causal)).busy == near(
        flops / ATTENTION_FLOPS
    )


def test_a_convolution():
    x, weight = empty(4, 256, 64, 64, dtype=torch.float32), empty(256, 256, 3, 3, dtype=torch.float32)
    flops = 2 * x.numel() * 256 * 9
    # cuDNN uses TF32 by default, at half the rate of half precision.
    assert timed(lambda: F.conv2d(x, weight, padding=1)).busy == pytest.approx(
        2 * flops / HALF_FLOPS, rel=0.02
    )


def test_each_direction_has_one_engine():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    assert timed(copy(True)).elapsed == near(COPY_SECONDS)
    assert timed(copy(True, first), copy(True, second)).elapsed == near(2 * COPY_SECONDS)
    assert timed(copy(True, first), copy(False, second)).elapsed == near(COPY_BYTES / DUPLEX_RATE)


def test_overlap_and_a_stall():
    side = torch.cuda.Stream()
    overlapped = timed(copy(False, side), product())
    assert overlapped.elapsed == near(PRODUCT_SECONDS)
    assert overlapped.idle_share < 0.001
    stalled = timed(copy(False, side), lambda: torch.cuda.current_stream().wait_stream(side), product())
    assert stalled.elapsed == near(COPY_SECONDS + PRODUCT_SECONDS)
    assert stalled.idle_share == near(COPY_SECONDS / stalled.elapsed)


def test_events_tell_the_time_and_answer_queries_by_it():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    product()()
    end.record()
    assert not end.query()
    cudasim.clock()
    assert end.query()
    assert start.elapsed_time(end) == near(1e3 * PRODUCT_SECONDS)


def test_polling_ends_and_counts_as_a_wait():
    product()()
    while not torch.cuda.current_stream().query():
        pass
    assert cudasim.counts()["syncs"] == 1


def test_small_kernels_wait_for_the_host_unless_a_graph_launches_them():
    x, graph = empty(8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(200):
            x.neg_()
    assert timed(*[x.neg_] * 200).idle_share > 0.5
    assert timed(graph.replay).idle_share < 0.1


def test_a_graphs_branches_overlap():
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    start_copy, multiply = copy(True, side), product()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        start_copy()
        multiply()
        torch.cuda.current_stream().wait_stream(side)
    assert timed(graph.replay, graph.replay).elapsed == near(2 * PRODUCT_SECONDS)


WAITS = {
    "item": lambda x: x[0].item(),
    "to the host": lambda x: x.cpu(),
    "to pageable memory": lambda x: torch.empty_like(x, device="cpu").copy_(x, non_blocking=True),
    "to the device": lambda x: torch.ones(8).cuda(),
    "much from pageable memory": lambda x: torch.ones(1 << 20).cuda(non_blocking=True),
    "nonzero": lambda x: x.nonzero(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
    "cudaFree": lambda x: torch.cuda.empty_cache(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_wait_counts_once_and_stalls_the_host(wait):
    x = empty(8)
    torch.cuda.empty_cache()
    empty(1 << 28)
    torch.cuda._sleep(10**9)
    slept = torch.cuda.current_stream().record_event()
    cudasim.counts()
    WAITS[wait](x)
    assert cudasim.counts()["syncs"] == 1
    assert slept.query()
