"""Ranks that clear or scale an averaged gradient differently: one process's result, or an error on all."""

import copy
from contextlib import nullcontext

import pytest
import torch
from ranks import on_ranks
from torch import nn
from zero.twins import Net, Twins, mesh_of, stages

import tightfit
from tightfit.zero.reducer import end_step

REFUSAL = r"ranks disagree about the gradient of layers\.\d\.\w+.*zero_grad on every rank"


def fail_backward(model):
    def fail(_):
        raise MemoryError

    with model.layers[0].bias.register_hook(fail), pytest.raises(MemoryError):
        model(0).backward()


def an_extra_backward_discarded(model, optimizer, odd):
    if odd:
        model(5).backward()
        optimizer.zero_grad()
    model(6).backward()


def the_only_backward_discarded(model, optimizer, odd):
    model(6).backward()
    if odd:
        model.zero_grad()


def zeroed_in_place_then_accumulated(model, optimizer, odd):
    model(5).backward()
    if odd:
        model.zero_grad(set_to_none=False)
    model(6).backward()


def zeroed_in_place_then_scaled_by_all(model, optimizer, odd):
    model(5).backward()
    if odd:
        optimizer.zero_grad(set_to_none=False)
    for param in model.parameters():
        param.grad /= 2


def retried_after_a_failure(model, optimizer, odd):
    if odd:
        fail_backward(model)
        model.zero_grad()
    model(6).backward()


def discarded_by_all_after_different_numbers_of_backwards(model, optimizer, odd):
    for seed in range(1 + odd):
        model(seed).backward()
    optimizer.zero_grad()
    model(6).backward()


def one_gradient_replaced(model, optimizer, odd):
    model(6).backward()
    if odd:
        model.layers[1].weight.grad = torch.zeros_like(model.layers[1].weight)


def scaled_by_different_factors(model, optimizer, odd):
    model(6).backward()
    model.layers[1].weight.grad /= torch.tensor(2.0 + odd) if odd else 2
    if odd:
        model.layers[1].bias.grad *= 1


def the_last_step_not_cleared(model, optimizer, odd):
    if not odd:
        optimizer.zero_grad()
        model(6).backward()


DIVERGING = [
    an_extra_backward_discarded,
    the_only_backward_discarded,
    zeroed_in_place_then_accumulated,
    zeroed_in_place_then_scaled_by_all,
    retried_after_a_failure,
    discarded_by_all_after_different_numbers_of_backwards,
    one_gradient_replaced,
    the_last_step_not_cleared,
]


def refuse_and_recover(twins, program):
    twins.backward()
    for optimizer in twins.optimizers:
        optimizer.step()
        if program is not the_last_step_not_cleared:
            optimizer.zero_grad()
    program(twins.model, twins.optimizer, twins.rank == twins.members[-1])
    for call in (lambda: twins.optimizer.clip_grad_norm_(1.0), twins.optimizer.step):
        with pytest.raises(RuntimeError, match=REFUSAL):
            call()
    twins.check()
    for optimizer in twins.optimizers:
        optimizer.zero_grad()
    twins.train(2).check()


@stages
@pytest.mark.parametrize("name", [program.__name__ for program in DIVERGING])
@on_ranks(2)
def test_every_rank_refuses_the_step_and_can_go_on(name, stage):
    refuse_and_recover(Twins(stage=stage), globals()[name])


@on_ranks(2)
def test_shards_scaled_by_different_factors():
    refuse_and_recover(Twins(), scaled_by_different_factors)


@on_ranks(2)
def test_whole_gradients_scaled_on_one_rank():
    def program(model, optimizer, odd):
        model(6).backward()
        if odd:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    refuse_and_recover(Twins(stage=1), program)


@stages
@on_ranks(4)
def test_one_rank_of_a_mesh_discards(stage):
    refuse_and_recover(Twins(group=mesh_of((2, 2)), stage=stage), an_extra_backward_discarded)


@stages
@on_ranks(2)
def test_under_no_sync_one_rank_can_discard_and_scale_its_own(stage):
    twins = Twins(stage=stage).train(1)
    with twins.optimizer.no_sync():
        if twins.rank:
            twins.model(5).backward()
            twins.optimizer.zero_grad()
        twins.model(twins.rank).backward()
    for param in twins.model.parameters():
        param.grad /= 1 + twins.rank
    ((twins.reference(0) + twins.reference(1) / 2) / 2).backward()
    twins.step()
    twins.check()


@stages
@on_ranks(2)
def test_different_ways_to_the_same_gradient_are_no_disagreement(stage):
    twins = Twins(stage=stage)
    for _ in range(2):
        twins.model(5).backward()
        for _ in range(1 + twins.rank):
            twins.model.zero_grad(set_to_none=False)
        twins.backward()
        for model in twins.models:
            gradient = model.layers[0].weight.grad
            gradient.mul_(1).mul_(0.25) if twins.rank else gradient.div_(4)
        for optimizer in twins.optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(twins.rank))
    twins.check()


@stages
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_all_ranks_zero_in_place_after_backward_failed_on_one(dtype, stage):
    disturbed, calm = (Twins(lambda: Net().to(dtype), stage=stage) for _ in range(2))
    for twins in (disturbed, calm):
        twins.train(1)
    fail_backward(disturbed.model) if disturbed.rank else disturbed.model(0).backward()
    for layer in reversed(disturbed.model.layers):  # the first to be zeroed has a gradient in flight
        layer.zero_grad(set_to_none=False)
    for twins in (disturbed, calm):
        twins.train(1)
    torch.testing.assert_close(disturbed.model.state_dict(), calm.model.state_dict(), rtol=0, atol=0)


@stages
@pytest.mark.parametrize("moment", ["forward", "backward", "forward, the others under no_sync"])
@on_ranks(4)
def test_a_rank_that_cannot_go_on_ends_the_step_on_all(moment, stage):
    def give_up(*_):
        error = tightfit.BudgetError("no room", 1, 2)
        for _ in range(2):  # as when it passes through nested handlers
            end_step(twins.model.parameters(), error)
        raise error

    twins = Twins(group=mesh_of((2, 2)), stage=stage).train(1)
    layer = twins.model.layers[0]
    attach = layer.bias.register_hook if moment == "backward" else layer.register_forward_hook
    with (
        attach(give_up) if twins.rank == 3 else nullcontext(),
        twins.optimizer.no_sync() if "no_sync" in moment else nullcontext(),
        pytest.raises(tightfit.BudgetError, match="no room") as caught,
    ):
        twins.model(0).backward()
        if "no_sync" in moment:
            twins.optimizer.step()
    assert caught.value.needed == 2
    assert twins.rank == 3 or "raised on rank 3" in caught.value.__notes__[0]
    twins.check()
    twins.train(2).check()


@stages
@on_ranks(2)
def test_a_batch_that_fit_refuses_on_one_rank_ends_the_step_on_both(stage):
    torch.manual_seed(0)
    model = tightfit.fit(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)), "1MiB")
    optimizer = tightfit.shard(torch.optim.SGD(model.parameters(), 1.0), model, stage=stage)
    twin, x = nn.Sequential(*copy.deepcopy(list(model))), torch.ones(8, 16)
    if torch.distributed.get_rank() == 0:  # asking is no step, so one rank may do it alone
        with pytest.raises(tightfit.BudgetError):
            tightfit.plan_for(model, torch.ones(1 << 14, 16))
    with pytest.raises(tightfit.BudgetError, match=r"budget is 1\.0 MiB"):
        model(torch.ones(1 << 14 if torch.distributed.get_rank() else 8, 16)).sum().backward()
    for each, stepping in ((model, optimizer), (twin, torch.optim.SGD(twin.parameters(), 1.0))):
        each(x).sum().backward()
        stepping.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
