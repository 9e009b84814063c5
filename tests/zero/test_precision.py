"""Half precision: master weights, fp32 sums and loss scaling."""

import copy
import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from zero.twins import ADAMW, SGD, MasterWeights, Net, Twins, alone, layouts, stages

import tightfit

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@stages
@layouts
@halves
@on_ranks(3)
def test_mixed_dtypes_match_master_weights_kept_by_hand(dtype, layout, stage):
    torch.manual_seed(0)
    model = Net(dtype, torch.float32, torch.float64)
    reference = MasterWeights(model, SGD)
    optimizer = tightfit.shard(SGD(model.parameters()), model, layout=layout, stage=stage, bucket_size=200)
    for first in range(0, 30, 6):
        for seed in (first, first + 3):
            model(seed + dist.get_rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
        reference.step(range(first, first + 6), ranks=3)
    masters = reference.check(model, optimizer)
    dist.all_reduce(count := torch.tensor(masters))
    assert count == sum(param.numel() for param in model.layers[0].parameters())


@halves
@pytest.mark.parametrize("way", ["one process", "stage 1", "stage 2"])
@on_ranks(2)
def test_small_gradients_and_small_updates_are_not_rounded_away(way, dtype):
    param = nn.Parameter(torch.ones(4, dtype=dtype))
    options = {"group": alone()} if way == "one process" else {"stage": int(way[-1])}
    optimizer = tightfit.shard(torch.optim.SGD([param], lr=2.0**-14), **options)
    for size in (1, *[2.0**-12] * 16):
        (param * size).sum().backward()
    optimizer.step()
    (master,) = (record.value for record in optimizer._local_state())
    assert master.tolist() == [1 - 2.0**-14 * (1 + 2.0**-8)] * len(master)
    assert param.tolist() == [1] * 4
    for _ in range(64):
        optimizer.step()
    assert param.tolist() == [1 - 2.0**-8] * 4


@layouts
@on_ranks(2)
def test_master_weights_follow_weights_loaded_later_and_survive_state_dict(layout):
    twins = Twins(lambda: Net().bfloat16(), partial(SGD, momentum=0), layout=layout).train(1)
    loaded = Net().bfloat16()
    reference = MasterWeights(loaded, partial(SGD, momentum=0))
    twins.model.load_state_dict(loaded.state_dict())
    for first in (0, 2, 4):
        twins.model(first + twins.rank).backward()
        twins.step()
        reference.step([first, first + 1], ranks=2)
        twins.optimizer.load_state_dict(copy.deepcopy(twins.optimizer.state_dict()))
    assert reference.check(twins.model, twins.optimizer)


def scaled_step(scaler, optimizer):
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


@stages
@layouts
@pytest.mark.parametrize("syncing", [True, False])
@pytest.mark.parametrize("unlucky", [0, 1])
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(unlucky, syncing, layout, stage):
    torch.manual_seed(0)
    model = Net(torch.float16, torch.float32, torch.float64)
    reference = MasterWeights(model, SGD)
    optimizer = tightfit.shard(SGD(model.parameters()), model, layout=layout, stage=stage, bucket_size=200)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step, scale in enumerate([1024, 1024, 512]):
        assert scaler.get_scale() == scale
        loss = model(2 * step + dist.get_rank())
        if step != 1:
            reference.step([2 * step, 2 * step + 1], ranks=2, scale=scale)
        elif dist.get_rank() == unlucky:
            loss = loss + 1e3 * model.layers[0].weight[0, 0].float()  # one element, so one owner sees it
        with nullcontext() if syncing else optimizer.no_sync():
            scaler.scale(loss).backward()
        scaled_step(scaler, optimizer)
        reference.check(model, optimizer)


@pytest.mark.parametrize("way", ["one process", "stage 1", "stage 2"])
@on_ranks(2)
def test_unscaling_then_clipping_a_fused_optimizer(way):
    options = (
        {"group": alone(), "members": [dist.get_rank()]} if way == "one process" else {"stage": int(way[-1])}
    )
    twins = Twins(make=partial(ADAMW, fused=True), **options)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(3):
        ours, theirs = twins.losses()
        scaler.scale(ours).backward()
        theirs.backward()
        scaler.unscale_(twins.optimizer)
        norm = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.05)
        torch.testing.assert_close(twins.optimizer.clip_grad_norm_(0.05), norm)
        scaled_step(scaler, twins.optimizer)
        twins.plain.step()
        twins.plain.zero_grad()
    twins.check()


def test_loss_scaling_of_fp16_weights_in_one_process():
    model = Net().half()
    reference = MasterWeights(model, SGD)
    optimizer = tightfit.shard(SGD(model.parameters()), model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for seed in range(3):
        scaler.scale(model(seed)).backward()
        scaled_step(scaler, optimizer)
        reference.step([seed], ranks=1, scale=1024)
    assert reference.check(model, optimizer)


@halves
def test_a_widened_gradient_is_an_ordinary_tensor(dtype):
    param = nn.Parameter(torch.ones(4, dtype=dtype))
    optimizer = tightfit.shard(SGD([param]))
    for size in (1, 2.0**-12):
        (param * size).sum().backward()
    expected = torch.full((4,), 1 + 2.0**-12)
    torch.save(param.grad, file := io.BytesIO())
    seen = [
        torch.load(io.BytesIO(file.getvalue())),
        copy.deepcopy(param.grad),
        torch.compile(
            lambda g: g.to(torch.float32) if g.dtype == torch.float32 else None, backend="aot_eager"
        )(param.grad),
    ]
    torch.testing.assert_close(seen, [expected] * 3, rtol=0, atol=0)
    torch.testing.assert_close(nn.utils.clip_grad_norm_([param], 1.0), expected.norm())
    torch.testing.assert_close(optimizer.clip_grad_norm_(1.0), torch.tensor(1.0))
    optimizer.zero_grad(set_to_none=False)
    assert not param.grad.any()
