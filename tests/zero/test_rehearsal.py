"""An optimizer that would do something else on a share is refused, and no other is."""

import random
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import optim
from zero.outsiders import SAM, Coupled, Positional, params_of, squares, squares_on_all_ranks
from zero.twins import Net, Twins, alone, mesh_of

import tightfit

COUPLED = {
    "global norm": partial(Coupled, rate=lambda grads: 0.1 / squares(grads).sqrt()),
    "clipped through a Python number": partial(Coupled, rate=lambda g: min(0.1, 1 / squares(g).item())),
    "too weak to show": partial(Coupled, rate=lambda grads: 0.1 + 1e-12 * squares(grads)),
    "hidden by noise": partial(Coupled, rate=lambda grads: torch.rand(()) / squares(grads)),
    "by count": partial(Coupled, rate=lambda grads: 0.5 / len(grads)),
    "by position": Positional,
    "SAM": SAM,
}


@pytest.mark.parametrize("name", COUPLED)
@on_ranks(2)
def test_a_coupling_is_refused_on_every_rank_before_any_weight_changes(name):
    twins = Twins(make=COUPLED[name])
    twins.backward()
    with pytest.raises(RuntimeError, match=r"when it was sharded.*couples parameters.*shape \(ranks, 1\)"):
        twins.optimizer.step()
    twins.check(atol=0)


@pytest.mark.parametrize("name", ["global norm", "by position"])
@on_ranks(2)
def test_a_coupling_is_exact_where_the_state_is_not_cut(name):
    Twins(make=COUPLED[name], group=mesh_of((2, 1))).train().check()
    Twins(make=COUPLED[name], group=alone(), members=[dist.get_rank()]).train().check()


class Trusting(optim.SGD):
    """Scales each parameter's step by its norm, as LARS does."""

    def step(self, closure=None):
        for param in params_of(self):
            param.grad *= param.detach().norm() / param.grad.norm()
        super().step()


@on_ranks(2)
def test_slices_are_refused_for_an_optimizer_that_is_not_elementwise():
    Twins(make=Trusting).train().check()
    with pytest.raises(RuntimeError, match=r'not element-wise.*layout="whole"'):
        Twins(make=Trusting, layout="slices").train(1)


def test_an_optimizer_that_would_miss_its_master_weights_is_refused():
    class Private(optim.SGD):
        def __init__(self, params):
            super().__init__(params)
            self.own = params_of(self)

        def step(self, closure=None):
            for param in self.own:
                param.data.sub_(param.grad, alpha=0.1)

    Twins(make=Private).train().check()
    with pytest.raises(RuntimeError, match="other than through param_groups"):
        Twins(lambda: Net().bfloat16(), Private).train(1)


@on_ranks(2)
def test_an_optimizer_that_sums_over_the_ranks_itself_is_let_through():
    twins = Twins(make=partial(Coupled, rate=lambda grads: 0.1 / squares_on_all_ranks(grads).sqrt()))
    twins.plain.rate = lambda grads: 0.1 / squares(grads).sqrt()
    twins.train().check()


@on_ranks(2)
def test_random_draws_are_no_coupling_and_the_trial_makes_none():
    for draw in (lambda _: torch.rand(()), lambda _: random.random()):
        model = Net()
        before = torch.get_rng_state().tolist(), random.getstate()
        optimizer = tightfit.shard(Coupled(model.parameters(), draw), model)
        assert (torch.get_rng_state().tolist(), random.getstate()) == before
        model(0).backward()
        optimizer.step()


@on_ranks(2)
def test_a_trial_that_cannot_run_is_a_warning():
    def rate(gradients):
        assert all(len(gradient) == 7 for gradient in gradients), "another size"
        return 0.1

    with pytest.warns(
        UserWarning, match="another size.*not known whether it treats each parameter by itself"
    ):
        twins = Twins(make=partial(Coupled, rate=rate))
    twins.train().check()
    with warnings.catch_warnings(action="error"):
        Twins(make=partial(Coupled, rate=rate), group=alone())
