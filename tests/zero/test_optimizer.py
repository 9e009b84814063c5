"""What users do with an optimizer, done to a sharded one."""

import copy
import gc
import io
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn, optim
from zero.twins import ADAMW, SGD, Net, Twins, batch, layouts, stages

import tightfit

ELEMENTWISE = {
    **{
        name: getattr(optim, name)
        for name in ("Adam", "Adamax", "NAdam", "RAdam", "Adadelta", "RMSprop", "Rprop", "ASGD")
    },
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.3),
    "fused AdamW": partial(ADAMW, fused=True),
    "fused SGD": partial(SGD, fused=True),
    "foreach amsgrad": partial(ADAMW, foreach=True, amsgrad=True, maximize=True),
    "foreach Nesterov": partial(SGD, foreach=True, nesterov=True),
    "tensor lr": partial(ADAMW, lr=torch.tensor(0.01)),
}


def is_sliced(optimizer):
    return any(record.value.shape != record.global_shape for record in optimizer._local_state())


@pytest.mark.parametrize("name", ELEMENTWISE)
@on_ranks(2)
def test_torchs_elementwise_optimizers_are_sliced_exactly(name):
    twins = Twins(make=ELEMENTWISE[name]).train()
    twins.check()
    assert is_sliced(twins.optimizer)


class Normalised(optim.SGD):
    """Neither element-wise nor safe to call twice a step, though its base class is both."""

    def __init__(self, params):
        super().__init__(params, lr=0.1, momentum=0.5)
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for param in self.param_groups[0]["params"]:
            param.grad /= param.grad.norm() * self.calls
        super().step()


@stages
@on_ranks(2)
def test_an_unknown_optimizer_gets_whole_parameters_and_one_call_a_step(stage):
    twins = Twins(make=Normalised, stage=stage).train()
    twins.check()
    assert twins.optimizer.calls == 3
    twins.optimizer.calls = twins.plain.calls = 10
    twins.train(1).check()


def named_groups(model):
    named = list(model.named_parameters())
    return [
        {"params": [item for item in named if "weight" in item[0]], "lr": 0.02},
        {"params": [item for item in named if "bias" in item[0]], "weight_decay": 0.0},
    ]


def with_an_empty_group(model):
    return [
        {"params": []},
        {"params": model.layers[0].parameters(), "lr": 0.2},
        {"params": model.layers[1:].parameters()},
    ]


@layouts
@pytest.mark.parametrize("built_on", ["optimizer", "wrapped"])
@pytest.mark.parametrize("groups", ["named", "empty"])
@on_ranks(2)
def test_groups_and_schedulers(groups, built_on, layout):
    twins = Twins(choose={"named": named_groups, "empty": with_an_empty_group}[groups], layout=layout)
    with warnings.catch_warnings(action="error"):
        schedulers = [
            optim.lr_scheduler.OneCycleLR(optimizer, [0.1 * g["lr"] for g in optimizer.param_groups], 6)
            for optimizer in (getattr(twins, built_on), twins.plain)
        ]
        for _ in range(4):
            twins.train(1)
            for scheduler in schedulers:
                scheduler.step()
    twins.check()


@on_ranks(2)
def test_a_scheduler_from_before_sharding_goes_on():
    def make(params):
        optimizer = SGD(params)
        optimizer.scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer

    twins = Twins(make=make)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            twins.train(1)
            for optimizer in twins.optimizers:
                optimizer.scheduler.step()
    twins.check()
    assert twins.optimizer.param_groups[0]["lr"] == 0.05 / 8


@stages
@layouts
@on_ranks(2)
def test_add_param_group(layout, stage):
    twins = Twins(choose=lambda model: model.layers[1:].parameters(), layout=layout, stage=stage).train(2)
    twins.model.layers[0].weight.data += twins.rank  # rank 0's must win
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        model.zero_grad()
        optimizer.add_param_group({"params": model.layers[0].parameters(), "lr": 0.3})
    twins.train().check()


@stages
@on_ranks(2)
def test_a_closure_that_clears_gradients_between_forward_and_backward(stage):
    twins = Twins(stage=stage)
    for _ in range(3):
        for optimizer, loss in zip(twins.optimizers, twins.losses(), strict=True):

            def closure(optimizer=optimizer, loss=loss):
                optimizer.zero_grad()
                (loss * 1).backward()
                return loss

            with torch.no_grad():
                assert optimizer.step(closure) is loss
    twins.check()


@on_ranks(2)
def test_step_hooks_run_once_a_step():
    calls = []

    def make(params):
        optimizer = SGD(params)
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        return optimizer

    twins = Twins(make=make)
    twins.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    twins.backward()
    twins.optimizer.step()
    assert calls == ["before", "after"]


class Odd(Net):
    """Tied, transposed, scalar, empty, complex and integer parameters."""

    def __init__(self):
        super().__init__()
        self.layers[2].weight = self.layers[1].weight
        self.layers[0].weight = nn.Parameter(torch.randn(23, 7).t() / 5)
        self.scale, self.nothing = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0, 3))
        self.phase = nn.Parameter(torch.randn(5, dtype=torch.complex64))
        self.count = nn.Parameter(torch.tensor([3]), requires_grad=False)

    def forward(self, seed):
        return (
            self.scale * super().forward(seed)
            + self.nothing.sum()
            + (self.phase * batch(seed, 5)).abs().mean()
        )


@stages
@layouts
@pytest.mark.parametrize("make", [SGD, ADAMW], ids=["SGD", "AdamW"])
@on_ranks(3)
def test_odd_parameters(make, layout, stage):
    twins = Twins(Odd, make, layout=layout, stage=stage).train()
    twins.check()
    assert twins.model.layers[0].weight.stride() == (1, 7)


class Wide(Net):
    """Has parts that are large enough to be gathered in place, beside small ones."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(23, 900), nn.Linear(900, 901), nn.Linear(901, 400)])
        self.unused = nn.Linear(900, 400)
        self.layers[2].weight = nn.Parameter(self.layers[2].weight.detach().t().contiguous().t())


@stages
@layouts
@on_ranks(2)
def test_large_parameters(layout, stage):
    Twins(Wide, layout=layout, stage=stage, bucket_size="3MiB").train().check(atol=1e-7)


class Single(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2))

    def forward(self, seed):
        return (self.weight - batch(seed, 2)).square().sum()


@stages
@layouts
@on_ranks(3)
def test_more_ranks_than_parameters_or_elements(layout, stage):
    twins = Twins(Single, ADAMW, layout=layout, stage=stage, max_grad_norm=1e9).train()
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.train().check()
    assert (twins.optimizer.memory().state == 0) == (twins.rank >= (1 if layout == "whole" else 2))


@stages
@layouts
@on_ranks(2)
def test_freezing_and_unfreezing(layout, stage):
    def build():
        model = Net()
        model.layers[:2].requires_grad_(False)
        return model

    twins = Twins(build, layout=layout, stage=stage).train()
    assert {record.param for record in twins.optimizer._local_state()} <= set(
        twins.model.layers[2].parameters()
    )
    for index, trainable in [(1, True), (2, False), (0, True), (2, True)]:
        for model in twins.models:
            model.layers[index].requires_grad_(trainable)
        twins.train(2).check()


@on_ranks(2)
def test_buffers_and_frozen_weights_come_from_rank_0():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(30, 5).requires_grad_(False), nn.Linear(5, 5), nn.BatchNorm1d(5))
        model(torch.randn(4, 30))
        model.register_buffer("mask", torch.rand(3) > seed)
        model.register_buffer("repeated", torch.randn(1, 3).expand(4, 3))
        return model

    model = build(dist.get_rank())
    tightfit.shard(SGD(model[1:].parameters()), model, bucket_size=100)
    torch.testing.assert_close(model.state_dict(), build(0).state_dict(), rtol=0, atol=0)


@layouts
@on_ranks(2)
def test_weights_loaded_after_sharding_are_the_ones_trained(layout):
    twins = Twins(layout=layout).train(1)
    weights = Net().state_dict()
    for model in twins.models:
        model.load_state_dict(weights)
    twins.train().check()


@layouts
@on_ranks(2)
def test_state_dict_resumes_exactly(layout):
    first = Twins(make=ADAMW, layout=layout).train()
    first.optimizer.param_groups[0]["lr"] = 0.003
    for rank in first.members:  # one at a time, which would hang if it communicated
        if rank == first.rank:
            torch.save(first.optimizer.state_dict(), file := io.BytesIO())
        dist.barrier()
    second = Twins(make=ADAMW, layout=layout)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twins in (first, second):
        twins.model(twins.rank).backward()
        twins.optimizer.step()
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


@layouts
@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(2)
def test_a_plain_optimizers_state_is_cut_down(when, layout):
    twins = Twins(make=ADAMW).train()
    optimizer, saved = ADAMW(twins.model.parameters()), copy.deepcopy(twins.plain.state_dict())
    if when == "before":
        optimizer.load_state_dict(saved)
    optimizer = tightfit.shard(optimizer, twins.model, layout=layout, bucket_size=300)
    if when == "after":
        optimizer.load_state_dict(saved)
    twins.optimizers = optimizer, twins.plain
    assert 0 < optimizer.memory().state < 1.5 * optimizer.memory().parameters
    twins.train().check()


@layouts
@on_ranks(2)
def test_state_is_refilled_through_its_records(layout):
    first, second = (Twins(make=ADAMW, layout=layout, bucket_size=size).train() for size in (300, 170))
    whole = dict(
        zip(second.model.parameters(), map(first.plain.state.get, first.reference.parameters()), strict=True)
    )
    second.optimizer._allocate_state({})
    assert second.optimizer.memory().state == 0
    second.optimizer._allocate_state(
        {
            param: {name: (value.shape, value.dtype) for name, value in state.items()}
            for param, state in whole.items()
        }
    )
    for param, name, _, start, value in second.optimizer._local_state():
        value.view(-1).copy_(whole[param][name].flatten()[start : start + value.numel()])
    second.optimizer._state_loaded()
    second.train().check()


@on_ranks(2)
def test_dropping_the_optimizer_gives_the_model_back_to_autograd():
    twins = Twins()
    twins.model(twins.rank).backward()
    model, reference = twins.models
    del twins
    gc.collect()
    for each in (model, reference):
        each(7 + dist.get_rank()).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


@layouts
def test_one_process_needs_no_process_group_and_changes_nothing(layout):
    twins = Twins(make=ADAMW, layout=layout).train()
    twins.check(atol=1e-7)
    assert isinstance(twins.optimizer, optim.Optimizer)
    assert twins.optimizer.param_groups[0]["params"][0] is twins.model.layers[0].weight
    twins.backward()
    torch.testing.assert_close(twins.model.layers[0].weight.grad, twins.reference.layers[0].weight.grad)
    assert not dist.is_initialized()
