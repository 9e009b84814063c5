"""Other threads draw random numbers, or train models of their own."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
import torch
from torch import nn
from torch.nn import functional
from twins import assert_same_state

import tightfit
from tightfit.variants.variant import Traced

NOISE = {
    "dropout": lambda x: functional.dropout(x, 0.5),
    "rand_like": lambda x: x * torch.rand_like(x),
    "randn": lambda x: x * torch.randn(x.shape, dtype=x.dtype, device=x.device),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
}


def linear_in_each_weight(noise):
    """So a weight times its gradient sums to the loss, if backward used forward's draws."""

    def forward(net, x):
        for wide, narrow in net.blocks:
            x = narrow(noise(wide(x)))
        return x.sum()

    blocks = [nn.Sequential(nn.Linear(16, 64, bias=False), nn.Linear(64, 16, bias=False)) for _ in range(4)]
    return models.Net(forward, depth=0, blocks=nn.ModuleList(blocks)).double()


@pytest.fixture
def interrupting(monkeypatch):
    """Has another thread do some work just before each segment's forward, first or replayed."""

    def arrange(work):
        plain = Traced.forward

        def forward(*args):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            return plain(*args)

        monkeypatch.setattr(Traced, "forward", forward)

    return arrange


def assert_consistent(model, device="cpu"):
    model.zero_grad()
    loss = model(torch.ones(512, 16, dtype=torch.float64, device=device))
    loss.backward()
    for weight in model.parameters():
        assert (weight.grad * weight).sum().item() == pytest.approx(loss.item(), rel=1e-9)


@pytest.mark.parametrize(("name", "compile"), [*((name, False) for name in NOISE), ("dropout", True)])
def test_backward_repeats_forwards_draws_and_the_other_thread_repeats_none(name, compile, interrupting):
    model, drawn = tightfit.fit(linear_in_each_weight(NOISE[name]), "min", compile=compile), []
    assert_consistent(model)
    interrupting(lambda: drawn.extend(torch.rand(1 + len(drawn) % 3, dtype=torch.float64).tolist()))
    for _ in range(2):
        assert_consistent(model)
    assert any(segment.span is not None for segment in tightfit.plan_of(model).segments)
    assert len(set(drawn)) == len(drawn) > 8


def test_a_thread_that_draws_all_the_time():
    model, done = tightfit.fit(linear_in_each_weight(NOISE["dropout"]), "min"), threading.Event()
    assert_consistent(model)

    def draw():
        while not done.wait(0.0002):
            torch.rand(10)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            for _ in range(10):
                assert_consistent(model)
        finally:
            done.set()


@pytest.mark.cuda
def test_on_a_gpu_it_is_named(interrupting):
    model = tightfit.fit(linear_in_each_weight(NOISE["dropout"]).cuda(), "min", compile=False, offload=False)
    assert_consistent(model, "cuda")
    model.zero_grad()
    loss = model(torch.ones(512, 16, dtype=torch.float64, device="cuda"))
    interrupting(lambda: torch.rand(10, device="cuda"))
    with pytest.raises(RuntimeError, match="another thread drew from the default generator of cuda"):
        loss.backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_threads_with_a_model_each(device):
    def train(model, barrier=None):
        for rows in (512, 512, 300, 700):
            if barrier is not None:
                barrier.wait(120)
            model(models.rows(rows).to(device)).square().mean().backward()

    twins = [models.plain_net(depth=depth).to(device) for depth in (5, 7)]
    fitted = [tightfit.fit(copy.deepcopy(twin), "min", compile=False, offload=False) for twin in twins]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, fitted, [threading.Barrier(2)] * 2))
    for model, twin in zip(fitted, twins, strict=True):
        train(twin)
        assert_same_state(model, twin)
        assert not tightfit.stats_of(model).eager_regions


@pytest.mark.cuda
def test_a_forward_that_differentiates_while_another_threads_backward_waits_for_its_turn():
    inside, queued, finished = threading.Event(), threading.Event(), []

    @torch.compiler.disable
    def slope(x):
        inside.set()
        assert queued.wait(60)
        return torch.autograd.grad(x.sin().sum(), x)[0]

    def differentiating():
        x = models.rows().cuda().requires_grad_()
        finished.append(tightfit.fit(lambda x: slope(x) * x, "4GiB", compile=False)(x))

    def backward():
        assert inside.wait(60)
        finished.append(loss.backward())

    model = tightfit.fit(models.plain_net().cuda(), "4GiB", compile=False)
    loss = model(models.rows().cuda()).sum()
    loss.register_hook(lambda _: queued.set())  # the GPU's one backward thread is now in this graph
    threads = [threading.Thread(target=work, daemon=True) for work in (differentiating, backward)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert len(finished) == 2
