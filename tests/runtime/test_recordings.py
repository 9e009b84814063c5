"""CUDA graphs. On CPU a stand-in records operators, and runs them again on the same tensors."""

import contextlib

import models
import pytest
import torch
from models import Net, plain_net, rows
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from twins import actions, both, eager_reasons, rebudget, step_of, twins

import tightfit
from tightfit.device.graphs import Recorder


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def play(self):
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            for func, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


@pytest.fixture(autouse=True)
def simulated(request, monkeypatch):
    def record(self, work):
        with Tape() as tape:
            return tape.play, work()

    if not request.node.get_closest_marker("cuda") and "refused" not in request.node.name:
        monkeypatch.setattr(Recorder, "__init__", lambda self, device: None)
        monkeypatch.setattr(Recorder, "check", lambda device: None)
        monkeypatch.setattr(Recorder, "rehearsing", lambda self: contextlib.nullcontext())
        monkeypatch.setattr(Recorder, "record", record)
        monkeypatch.setattr(Recorder, "pool_bytes", lambda self: (0, 0))
        monkeypatch.setattr(Recorder, "wait", lambda self: None)


def noisy(net, x):
    hidden = net.through(F.dropout(net.norm(net.through(x, 0, 2)), 0.3), 2)
    return hidden.square().mean(), hidden


def loss_of(model, seed=0, count=256):
    return model(rows(count, seed).to(models.like(model)))[0]


def settled(budget="1GiB", device="cpu", **options):
    model, twin = twins(Net(noisy, norm=nn.BatchNorm1d(16)).to(device), budget, cuda_graphs=True, **options)
    for seed in range(4):
        both(model, twin, step_of(loss_of, seed), seed)
    assert actions(model) - {"eager"} == {"CUDA graph"}
    return model, twin


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def pair(request):
    return settled(device=request.param, compile=False)


def test_accumulation_earlier_outputs_and_fresh_draws(pair):
    def work(model):
        outputs = []
        for _ in range(3):
            loss, hidden = model(rows().to(models.like(model)))
            hidden.retain_grad()
            loss.mul_(0.5).backward()
            outputs += [hidden, hidden.grad]
        return outputs

    first, _, second, *_ = both(*pair, work)
    assert "CUDA graph" in actions(pair[0])
    assert not torch.equal(first, second)


def test_a_second_forward_and_a_new_shape_run_unrecorded(pair):
    def two(model):
        first, second = loss_of(model, 1), loss_of(model, 2)
        first.backward()
        second.backward()

    both(*pair, two)
    assert "CUDA graph" not in actions(pair[0])
    both(*pair, lambda model: loss_of(model, count=100).backward())
    assert "CUDA graph" not in actions(pair[0])
    for _ in range(3):
        both(*pair, lambda model: loss_of(model, count=100).backward())
    assert "CUDA graph" in actions(pair[0])


def retained(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss_of(model, 5).backward()
    loss.backward()


def penalised(model):
    slopes = torch.autograd.grad(loss_of(model), list(model.parameters()), create_graph=True)
    sum(slope.square().sum() for slope in slopes).backward()


def moved(model):
    for weight in model.parameters():
        weight.data = weight.data * 0.5
    loss_of(model).backward()


@pytest.mark.parametrize("work", [retained, penalised, moved])
def test_what_a_recording_cannot_serve(pair, work):
    both(*pair, work)
    both(*pair, step_of(loss_of))


def test_what_eager_refuses_raises(pair):
    model, _ = pair
    loss = loss_of(model)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = loss_of(model)
    with torch.no_grad():
        model.layers[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_without_a_gradient_is_learnt():
    model, twin = twins(Net(lambda net, x: (net.through(x, 0, 2).sum(), net.through(x, 2))), cuda_graphs=True)
    played = []
    for seed in range(8):
        both(model, twin, step_of(loss_of, seed))
        played.append("CUDA graph" in actions(model))
    assert played[-2:] == [True, True]
    assert model.layers[3].weight.grad is None


def test_pools_count_against_the_budget_and_give_way():
    def step(count):
        return step_of(lambda model, _: model(rows(count)).square().mean())

    budget = 400 << 10
    model, twin = twins(plain_net(depth=32), budget, cuda_graphs=True)
    for _ in range(4):
        both(model, twin, step(128))
    plan = tightfit.plan_of(model)
    assert "CUDA graph" in actions(model) and "CUDA graphs" in str(plan)
    assert budget / 2 < plan.peak <= budget
    both(model, twin, step(300))
    assert "CUDA graphs" not in str(tightfit.plan_of(model))
    rebudget(model, tightfit.plan_of(model).floor)
    for _ in range(3):
        both(model, twin, step(300))
    assert "which the budget lacks" in eager_reasons(model)


def test_a_language_model():
    model, loss = models.llama(2)
    model, twin = twins(model, cuda_graphs=True, outputs=["loss"])
    for seed in (1, 3, 5, 7):
        both(model, twin, step_of(loss, seed), seed)
    assert actions(model) - {"eager"} == {"CUDA graph"}


def test_on_cpu_it_is_refused():
    with pytest.raises(ValueError, match="cuda_graphs=True needs a model on a CUDA device"):
        tightfit.fit(plain_net(), cuda_graphs=True)(rows())


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
def test_copies_are_recorded_too(compile):
    model, twin = twins(plain_net(depth=32).cuda(), "min", cuda_graphs=True, compile=compile)
    for seed in range(5):
        both(model, twin, step_of(lambda each, seed: each(rows(1 << 18, seed).cuda()).square().mean(), seed))
    assert "CUDA graph" in actions(model)
