"""Methods other than `step` that read the state or write the weights."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from zero.outsiders import SAM, Lookahead, ScheduleFree
from zero.twins import SGD, MasterWeights, Net, Twins, alone, batch, layouts, stages

import tightfit


def call(twins, name):
    for optimizer in twins.optimizers:
        getattr(optimizer, name)()
    twins.check()


def train_and_evaluate(twins):
    for _ in range(2):
        call(twins, "train")
        twins.train(2)
        call(twins, "eval")
        call(twins, "eval")


@stages
@layouts
@on_ranks(2)
def test_schedule_free_modes(layout, stage):
    def build():
        model = Net()
        model.layers[0].weight = nn.Parameter(torch.randn(23, 7).t() / 5)
        return model

    train_and_evaluate(Twins(build, ScheduleFree, layout=layout, stage=stage))


@on_ranks(2)
def test_a_rank_that_owns_nothing_gets_the_weights_too():
    class Single(nn.Linear):
        def forward(self, seed):
            return super().forward(batch(seed, 4, 3)).square().mean()

    train_and_evaluate(Twins(lambda: Single(3, 2, bias=False), ScheduleFree))


@on_ranks(2)
def test_the_method_can_be_called_on_the_optimizer_that_was_given():
    twins = Twins(make=ScheduleFree)
    call(twins, "train")
    twins.train(2)
    twins.optimizers = twins.wrapped, twins.plain
    call(twins, "eval")


@on_ranks(2)
def test_a_run_saved_for_evaluation_resumes():
    first, second = Twins(make=ScheduleFree), Twins(make=ScheduleFree)
    train_and_evaluate(first)
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.model.load_state_dict(first.model.state_dict())
    first.model, first.optimizers = second.model, (second.optimizer, first.plain)
    train_and_evaluate(first)


@pytest.mark.parametrize(("name", "method"), [("ScheduleFree", "eval"), ("Lookahead", "swap")])
@on_ranks(2)
def test_master_weights_are_the_ones_written(name, method):
    for group, ranks in [(None, range(2)), (alone(), [dist.get_rank()])]:
        torch.manual_seed(0)
        model, make = Net(torch.bfloat16), {"ScheduleFree": ScheduleFree, "Lookahead": Lookahead}[name]
        reference = MasterWeights(model, make)
        optimizer = tightfit.shard(make(model.parameters()), model, group=group)
        for each in (optimizer, reference.optimizer) if make is ScheduleFree else ():
            each.train()
        model(dist.get_rank()).backward()
        optimizer.step()
        reference.step(ranks, len(ranks))
        for each in (optimizer, reference.optimizer):
            getattr(each, method)()
        for param, master in zip(reference.model.parameters(), reference.masters, strict=True):
            param.data.copy_(master)
        reference.check(model, optimizer)


@on_ranks(2)
def test_one_rank_alone_may_call_a_method_that_only_reads():
    twins = Twins(make=ScheduleFree)
    call(twins, "train")
    twins.train(1)
    if twins.rank == 0:
        assert twins.optimizer.count_params() == 6
        assert 0 < twins.optimizer.count_states() < 6
    twins.train(1).check()


@stages
@on_ranks(2)
def test_writing_weights_on_one_rank_alone_raises_on_all(stage):
    twins = Twins(make=ScheduleFree, stage=stage)
    call(twins, "train")
    twins.train(1)
    with pytest.raises(RuntimeError, match="wrote weights on some ranks only"):
        twins.train(1) if twins.rank else twins.optimizer.eval()


def two_passes(twins):
    for _ in range(2):
        for name in ("first_step", "second_step"):
            twins.backward()
            call(twins, name)
        for optimizer in twins.optimizers:
            optimizer.zero_grad()


@on_ranks(2)
def test_sam_in_two_calls():
    two_passes(Twins(make=SAM, group=alone(), members=[dist.get_rank()]))
    two_passes(twins := Twins(make=SAM, stage=1))
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.backward()
    with pytest.raises(RuntimeError, match=r"SAM\.first_step changes weights by their gradients"):
        twins.optimizer.first_step()
    twins.check()


@on_ranks(2)
def test_sam_around_a_sharded_optimizer():
    twins = Twins(make=SAM)
    around = SAM(twins.model.parameters(), lambda groups: tightfit.shard(SGD(groups), stage=1))
    twins.optimizers = around, twins.plain
    two_passes(twins)
