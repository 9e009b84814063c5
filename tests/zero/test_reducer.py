"""Gradients: accumulating, clearing and clipping them, and backwards that are out of the ordinary."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from zero.twins import ADAMW, SGD, Net, Twins, alone, batch, layouts, stages

import tightfit


def spy(name):
    return mock.patch.object(dist, name, wraps=getattr(dist, name))


@stages
@layouts
@pytest.mark.parametrize("overlap", [True, False])
@on_ranks(2)
def test_accumulation_with_any_mix_of_no_sync(overlap, layout, stage):
    twins = Twins(layout=layout, stage=stage, overlap=overlap)
    for pattern in ("ss", "nns", "s", "sn", "n", "snsn", ""):
        for letter in pattern:
            with twins.optimizer.no_sync() if letter == "n" else nullcontext():
                twins.backward()
        twins.step()
        twins.check()


@stages
@on_ranks(2)
def test_no_sync_does_not_communicate(stage):
    twins = Twins(stage=stage).train(1)
    with spy("all_reduce") as reports, spy("all_to_all_single") as buckets:
        with twins.optimizer.no_sync():
            twins.backward()
        assert not reports.called and not buckets.called
        twins.backward()
        assert reports.called and buckets.called


@stages
@on_ranks(3)
def test_ranks_may_run_different_numbers_of_backwards(stage):
    twins = Twins(stage=stage)
    for step in range(3):
        for rank in twins.members:
            for seed in range(10 * rank, 10 * rank + (rank + step) % 3):
                (twins.reference(seed) / 3).backward()
                if rank == twins.rank:
                    twins.model(seed).backward()
        twins.step()
    twins.check()


@stages
@pytest.mark.parametrize("clear", ["model", "model, to zeros", "optimizer, to zeros", "by hand", "never"])
@on_ranks(2)
def test_every_way_to_clear_gradients(clear, stage):
    twins = Twins(stage=stage)
    for backwards in (1, 2, 0, 1):  # with no backward, zeros still decay the weights and None does not
        for _ in range(backwards):
            twins.backward()
        for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
            optimizer.step()
            if clear == "by hand":
                model.layers[1].weight.grad = None
            elif clear != "never":
                (model if "model" in clear else optimizer).zero_grad(set_to_none="zeros" not in clear)
        twins.check()
    assert (twins.optimizer.memory().gradients == 0) == (clear == "model")


@stages
@on_ranks(2)
def test_gradients_can_be_discarded_scaled_and_assigned(stage):
    twins = Twins(stage=stage)
    twins.backward()
    for model in twins.models:
        model.zero_grad()
    twins.backward()
    for model, assigned in zip(twins.models, (twins.rank, 0.5), strict=True):
        model.layers[0].weight.grad /= 4
        model.layers[1].weight.grad.data.mul_(torch.tensor(3.0))
        model.layers[2].bias.grad = torch.full((7,), float(assigned))
    twins.step()
    twins.check()


@layouts
@on_ranks(3)
def test_stage_1_leaves_whole_averaged_gradients(layout):
    twins = Twins(layout=layout, stage=1)
    for _ in range(2):
        twins.backward()
        torch.testing.assert_close(*([param.grad for param in model.parameters()] for model in twins.models))


@pytest.mark.parametrize("overlap", [True, False])
@on_ranks(2)
def test_buckets_leave_during_backward_even_in_the_first_step(overlap):
    def build():
        model = Net()
        model.unused = nn.Linear(7, 7)  # expected first, and must not hold up the others
        return model

    twins = Twins(build, overlap=overlap)
    sent = []
    with spy("all_to_all_single") as buckets:
        twins.model.layers[0].weight.register_hook(lambda _: sent.append(buckets.call_count))
        for _ in range(2):
            buckets.reset_mock()
            twins.train(1)
    assert min(sent) >= 2 if overlap else sent == [0, 0]


@on_ranks(2)
def test_small_parameters_share_one_collective():
    twins = Twins(bucket_size="25MiB")
    with spy("all_to_all_single") as reductions, spy("broadcast") as gathers:
        twins.train(1)
    assert (reductions.call_count, gathers.call_count) == (1, 2)


@stages
@layouts
@pytest.mark.parametrize("limit", [0.05, 100.0])
@pytest.mark.parametrize("how", ["method", "argument"])
@on_ranks(3)
def test_clipping(how, limit, layout, stage):
    twins = Twins(layout=layout, stage=stage, max_grad_norm=limit if how == "argument" else None)
    for step in range(3):
        with twins.optimizer.no_sync() if step == 1 else nullcontext():
            twins.backward()
        norm = nn.utils.clip_grad_norm_(twins.reference.parameters(), limit)
        assert 0.05 < norm < 100
        if how == "method":
            torch.testing.assert_close(twins.optimizer.clip_grad_norm_(limit), norm)
        twins.step()
    twins.check(atol=1e-6)


@pytest.mark.parametrize("foreach", [None, True, False])
@on_ranks(2)
def test_torchs_clipping_is_right_or_names_the_method(foreach):
    twins = Twins(stage=1)
    twins.backward()
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.05, foreach=foreach) for model in twins.models]
    torch.testing.assert_close(*norms)
    twins.step()
    twins.check(atol=1e-6)
    for stage, syncing in [(2, True), (2, False), (1, False)]:
        twins = Twins(stage=stage)
        with nullcontext() if syncing else twins.optimizer.no_sync():
            twins.backward()
        for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
            with pytest.raises(RuntimeError, match=r"optimizer\.clip_grad_norm_"):
                clip(twins.model.parameters(), 0.05, foreach=foreach)
        twins.step()
        twins.check()


class Recomputing(Net):
    """The middle layer's gradient arrives twice, in backwards of their own if they are reentrant."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, seed):
        hidden = self.layers[0](batch(seed, 6, 23))
        for index in (1, 1, 2):
            hidden = checkpoint(self.layers[index], hidden, use_reentrant=self.reentrant).tanh()
        return hidden.square().mean()


@stages
@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(2)
def test_activation_checkpointing(reentrant, stage):
    Twins(lambda: Recomputing(reentrant), stage=stage).train().check()


@stages
@on_ranks(2)
def test_a_gradient_penalty_and_a_retained_graph(stage):
    class Penalised(Net):
        def forward(self, seed):
            loss = super().forward(seed)
            gradients = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
            return loss + sum(gradient.square().sum() for gradient in gradients)

    twins = Twins(Penalised, stage=stage)
    for _ in range(2):
        for model, loss in zip(twins.models, twins.losses(), strict=True):
            loss.backward(retain_graph=True)
            loss.backward(inputs=[model.layers[1].weight])
        twins.step()
    twins.check()


@stages
@pytest.mark.parametrize("steps_before", [0, 1])
@on_ranks(2)
def test_training_goes_on_after_backward_fails_on_one_rank(steps_before, stage):
    def fail(_):
        raise MemoryError

    twins = Twins(stage=stage).train(steps_before)
    if twins.rank:
        with twins.model.layers[0].bias.register_hook(fail), pytest.raises(MemoryError):
            twins.model(0).backward()
    else:
        twins.model(0).backward()
    twins.model.zero_grad()
    twins.train().check()


@stages
@on_ranks(2)
def test_two_optimizers_share_a_model(stage):
    class Crossed(Net):
        def forward(self, seed):
            hidden = self.layers[0](batch(seed, 6, 23))
            for index in (1, 2) if seed % 2 else (2, 1):
                hidden = self.layers[index](hidden).tanh()
            return hidden.square().mean()

    twins = Twins(Crossed, choose=lambda model: model.layers[:2].parameters(), stage=stage)
    second = tightfit.shard(ADAMW(twins.model.layers[2].parameters()), stage=stage)
    twins.optimizers += (second, ADAMW(twins.reference.layers[2].parameters()))
    twins.train().check()


@stages
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on_ranks(2)
def test_a_model_compiles_while_it_holds_gradients(dtype, stage):
    for group in (None, alone()):
        results = []
        for compiled in (False, True):
            torch.compiler.reset()
            torch.manual_seed(0)
            model = nn.Linear(5, 3, dtype=dtype)
            optimizer = tightfit.shard(SGD(model.parameters()), model, stage=stage, group=group)
            last = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
            for seed, forward in enumerate((model, model, last)):
                forward(batch(seed + dist.get_rank(), 4, 5).to(dtype)).square().sum().backward()
            optimizer.step()
            results.append(model.state_dict())
        torch.testing.assert_close(*results)


@stages
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on_ranks(2)
def test_moving_the_model_to_where_it_is_keeps_its_gradients(dtype, stage):
    results = []
    for move in (False, True):
        twins = Twins(lambda: Net().to(dtype), stage=stage)
        twins.backward()
        if move:
            twins.model.to("cpu")
        twins.train(1)
        results.append(twins.model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)
