"""Optimizers around other optimizers, and ones that keep or change more than torch's do."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn, optim
from zero import outsiders
from zero.outsiders import SAM, Around, ByLoss, Lookahead, Rebinding
from zero.twins import ADAMW, SGD, MasterWeights, Net, Twins, alone, layouts, mesh_of, stages

import tightfit

names = pytest.mark.parametrize("name", ["Around", "Lookahead", "Pair", "Rebinding"])


@stages
@names
@on_ranks(2)
def test_weights_equal_one_process_and_no_state_is_repeated(name, stage):
    twins = Twins(make=getattr(outsiders, name), stage=stage).train(4)
    twins.check()
    dist.all_reduce(total := torch.tensor(twins.optimizer.memory().state))
    copies = {"Around": 2, "Lookahead": 2, "Pair": 2, "Rebinding": 1}[name]
    assert total / twins.optimizer.memory().parameters == pytest.approx(copies, abs=0.1)


@names
@on_ranks(2)
def test_half_precision_weights_follow_their_masters(name):
    for group, ranks in [(None, range(2)), (alone(), [dist.get_rank()])]:
        torch.manual_seed(0)
        model, make = Net(torch.bfloat16), getattr(outsiders, name)
        reference = MasterWeights(model, make)
        optimizer = tightfit.shard(make(model.parameters()), model, group=group)
        for first in (0, 2, 4):
            model(first + dist.get_rank()).backward()
            optimizer.step()
            optimizer.zero_grad()
            reference.step([first + rank for rank in ranks], len(ranks))
        reference.check(model, optimizer)


@pytest.mark.parametrize("name", ["Around", "Lookahead"])
@on_ranks(2)
def test_an_elementwise_pair_can_be_sliced(name):
    Twins(make=getattr(outsiders, name), layout="slices").train(4).check()


@names
@pytest.mark.parametrize("through", ["state_dict", "checkpoint"])
@on_ranks(2)
def test_resuming_brings_back_all_the_state(through, name, tmp_path):
    first, second = (Twins(make=getattr(outsiders, name)) for _ in range(2))
    first.train(3)
    if through == "checkpoint":
        tightfit.save(tmp_path, {"model": first.model, "optimizer": first.optimizer})
        tightfit.load(tmp_path, {"model": second.model, "optimizer": second.optimizer})
    else:
        second.model.load_state_dict(first.model.state_dict())
        second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    first.model, first.optimizers = second.model, (second.optimizer, first.plain)
    first.train(2).check()


@on_ranks(2)
def test_a_plain_state_dict_brings_the_counts_that_belong_to_no_parameter():
    first, second = Twins(make=Rebinding).train(2), Twins(make=Rebinding)
    second.optimizer.load_state_dict(first.plain.state_dict())
    assert (second.optimizer.calls, second.optimizer.state["k"].tolist()) == (2, [2])


def test_state_that_cannot_be_saved_is_named():
    twins = Twins().train(1)
    twins.optimizer.state["schedule"] = object()
    with pytest.warns(UserWarning, match="belong to no parameter.*not saved"):
        twins.optimizer.state_dict()


@on_ranks(2)
def test_a_parameter_without_a_gradient_is_still_shown():
    twins = Twins(make=Lookahead).train(1)
    for model in twins.models:
        model.layers[:2].requires_grad_(False)
    twins.train(3).check()


@stages
@on_ranks(2)
def test_gradients_that_the_step_clears_are_cleared_on_all_ranks(stage):
    twins = Twins(make=Rebinding, stage=stage)
    for _ in range(3):
        twins.backward()
        for optimizer in twins.optimizers:
            optimizer.step()
    twins.check()


@on_ranks(2)
def test_an_optimizers_own_zero_grad_is_the_one_called():
    class Fading(optim.SGD):
        def zero_grad(self):
            for param in outsiders.params_of(self):
                param.grad *= 0.5

    Twins(make=lambda params: Fading(params, lr=0.1)).train().check()


def step_with_closures(twins):
    for step in range(3):
        seeds = [[10 * step + twins.rank], [10 * step + rank for rank in twins.members]]
        for model, optimizer, own in zip(twins.models, twins.optimizers, seeds, strict=True):

            def closure(model=model, own=own):
                (loss := sum(map(model, own)) / len(own)).backward()
                return loss

            closure()
            optimizer.step(closure)
            optimizer.zero_grad()
    twins.check()


@stages
@on_ranks(2)
def test_an_optimizer_that_calls_the_closure_itself(stage):
    step_with_closures(Twins(make=lambda params: SAM(params, each=True), stage=stage))
    step_with_closures(Twins(make=ByLoss, stage=stage))
    step_with_closures(Twins(make=SAM, stage=stage, group=mesh_of((2, 1))))
    step_with_closures(Twins(make=SAM, group=alone(), members=[dist.get_rank()]))


@layouts
@pytest.mark.parametrize("through", ["state_dict", "checkpoint"])
@on_ranks(2)
def test_state_from_an_older_torch_is_converted(through, layout, tmp_path):
    first, second = Twins(make=ADAMW).train(2), Twins(make=ADAMW, layout=layout)
    old = ADAMW(second.model.parameters())
    old.load_state_dict(copy.deepcopy(first.plain.state_dict()))
    for state in old.state.values():
        state["step"] = int(state["step"])
    second.model.load_state_dict(first.model.state_dict())
    if through == "checkpoint":
        tightfit.save(tmp_path, {"optimizer": old})
        tightfit.load(tmp_path, {"optimizer": second.optimizer})
    else:
        second.optimizer.load_state_dict(old.state_dict())
    first.model, first.optimizers = second.model, (second.optimizer, first.plain)
    first.train(2).check()


@on_ranks(2)
def test_a_step_that_raises_on_one_rank_raises_on_all():
    class Fragile(optim.SGD):
        broken = False

        def step(self, closure=None):
            if self.broken:
                raise ArithmeticError

    twins = Twins(make=Fragile)
    twins.wrapped.broken = twins.rank == 1
    twins.backward()
    with pytest.raises(ArithmeticError) if twins.rank else pytest.raises(RuntimeError, match="another rank"):
        twins.optimizer.step()


@pytest.mark.parametrize(
    ("inner", "options", "message"),
    [
        (optim.LBFGS, {}, "LBFGS searches along all parameters"),
        (optim.Muon, {"layout": "slices"}, "Around works on whole matrices"),
        (lambda groups: tightfit.shard(SGD(groups)), {}, "one inside it, is sharded already"),
    ],
)
def test_what_is_refused_alone_is_refused_inside_another(inner, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tightfit.shard(Around(nn.Linear(3, 3, bias=False).parameters(), inner), **options)
