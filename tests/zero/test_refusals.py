"""Bad input is refused by name, on every rank, and training can go on afterwards."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn, optim
from zero.twins import ADAMW, SGD, Net, Twins, alone, mesh_of, stages

import tightfit


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (optim.Muon, {"layout": "slices"}, ValueError, 'Muon works on whole matrices.*layout="whole"'),
        (optim.Adafactor, {"layout": "slices"}, ValueError, "Adafactor works on whole matrices"),
        (optim.LBFGS, {}, TypeError, "LBFGS searches along all parameters"),
        (optim.SparseAdam, {}, TypeError, "SparseAdam needs sparse gradients"),
        (lambda params: optim.Adam(params, differentiable=True), {}, ValueError, "differentiable=False"),
        (list, {}, TypeError, "must be a torch.optim.Optimizer, not a list"),
        (lambda params: tightfit.shard(SGD(params)), {}, TypeError, "sharded already"),
        (SGD, {"layout": "rows"}, ValueError, "layout='rows' is not one of"),
        (SGD, {"stage": 3}, ValueError, "stage=3 must be 1 or 2"),
        (SGD, {"bucket_size": "plenty"}, ValueError, "bucket_size"),
        (SGD, {"bucket_size": 0}, ValueError, "bucket_size"),
        (SGD, {"max_grad_norm": -1}, ValueError, "max_grad_norm=-1 must be a positive number"),
        (SGD, {"state_device": "disk"}, ValueError, "state_device='disk' must be"),
        (SGD, {"group": [0, 1]}, TypeError, "group must be a process group or a DeviceMesh, not a list"),
        (SGD, {"model": "net"}, TypeError, "model must be an nn.Module"),
    ],
)
def test_bad_arguments(make, options, error, message):
    with pytest.raises(error, match=message):
        tightfit.shard(make(nn.Linear(3, 3, bias=False).parameters()), **options)


@pytest.mark.parametrize("model", [nn.LazyLinear(3), nn.Linear(3, 3, device="meta")], ids=["lazy", "meta"])
def test_parameters_without_values(model):
    with pytest.raises(ValueError, match="weight has no values yet"):
        tightfit.shard(SGD(model.parameters()), model)


def test_state_that_cannot_be_sliced_is_left_as_it_was():
    model = Net()
    optimizer = SGD(model.parameters())
    for param in model.parameters():
        optimizer.state[param]["norms"] = torch.ones(len(param))
    with pytest.raises(ValueError, match=r"'norms' has shape \(7,\) .* cannot be cut into slices"):
        tightfit.shard(optimizer, bucket_size=100)
    assert tightfit.shard(optimizer, layout="whole").memory().state == 6 * 7 * 4


def test_misuse_after_sharding():
    twins = Twins().train(1)
    with pytest.raises(RuntimeError, match="step the one that shard returned"):
        twins.wrapped.step()
    with pytest.raises(ValueError, match="sharded before"):
        tightfit.shard(twins.wrapped)
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.deepcopy(twins.optimizer)
    with pytest.raises(ValueError, match="max_norm=0 must be a positive"):
        twins.optimizer.clip_grad_norm_(0)
    twins.optimizer.param_groups[0]["params"].append(nn.Parameter(torch.ones(1)))
    with pytest.raises(RuntimeError, match="use add_param_group"):
        twins.optimizer.step()
    twins.optimizer.param_groups[0]["params"].pop()
    twins.train(1).check()
    twins.model.double()
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight was .*float32.* and is now .*float64"):
        twins.optimizer.step()


@on_ranks(2)
def test_a_model_under_ddp():
    model = nn.parallel.DistributedDataParallel(Net())
    with pytest.raises(TypeError, match="replaces DistributedDataParallel"):
        tightfit.shard(SGD(model.parameters()), model)


@on_ranks(2)
def test_a_model_under_fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Net(), mesh=mesh_of((2,)))
    with pytest.raises(TypeError, match=r"layers\.0\.weight is a DTensor"):
        tightfit.shard(SGD(model.parameters()), model)


@on_ranks(2)
def test_a_second_optimizer_takes_over_the_parameters():
    twins = Twins().train(1)
    old = twins.optimizer
    twins.optimizers = tightfit.shard(SGD(twins.model.parameters())), SGD(twins.reference.parameters())
    with pytest.raises(RuntimeError, match="a later call to shard took over"):
        old.step()
    twins.train().check()


DIFFERENCES = {
    "shape": (lambda model: model.layers.__setitem__(1, nn.Linear(7, 8)), r"layers\.1\.weight \(\[8, 7\]"),
    "dtype": (lambda model: model.layers[2].half(), r"layers\.2\.weight .*float16"),
    "frozen": (lambda model: model.layers[2].bias.requires_grad_(False), r"layers\.2\.bias .*not trained"),
    "count": (lambda model: model.layers.pop(2), "nothing"),
    "buffer": (lambda model: model.register_buffer("extra", torch.ones(1)), "extra"),
    "stage": (lambda model: None, "stage=1"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
@on_ranks(3)
def test_ranks_that_differ(difference):
    change, message = DIFFERENCES[difference]
    model, stage = Net(), 2
    if dist.get_rank() == 2:
        change(model)
        stage = 1 if difference == "stage" else 2
    with pytest.raises(ValueError, match=f"the ranks differ: rank 0 has .* where rank 2 has {message}"):
        tightfit.shard(SGD(model.parameters()), model, stage=stage)
    Twins().train(1).check()


@pytest.mark.parametrize("fault", ["layout", "meta"])
@on_ranks(3)
def test_a_fault_on_one_rank_is_raised_on_all(fault):
    faulty = dist.get_rank() == 1
    model = Net().to("meta" if faulty and fault == "meta" else "cpu")
    message = "layout='rows' is not one of" if fault == "layout" else "has no values yet"
    with pytest.raises(ValueError, match=message if faulty else f"rank 1 refused .*{message}"):
        tightfit.shard(
            SGD(model.parameters()), model, layout="rows" if faulty and fault == "layout" else "auto"
        )
    Twins().train(1).check()


@on_ranks(2)
def test_added_groups_that_differ_or_are_faulty_on_one_rank():
    twins = Twins().train(1)
    with pytest.raises(ValueError, match="the ranks differ"):
        twins.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1 + twins.rank))]})
    param = twins.model.layers[0].bias if twins.rank else nn.Parameter(torch.ones(7))
    with pytest.raises(ValueError, match="more than one parameter group"):
        twins.optimizer.add_param_group({"params": [param]})
    assert len(twins.optimizer.param_groups) == 1
    twins.train().check()


@stages
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@on_ranks(2)
def test_a_sparse_gradient_on_one_rank(dtype, stage):
    for group, sparse in [(None, dist.get_rank() == 1), (alone(), True)]:
        model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 2)).to(dtype)
        optimizer = tightfit.shard(SGD(model.parameters()), model, stage=stage, group=group)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(RuntimeError, match=r"0\.weight has a sparse gradient"):
            model(torch.tensor([1, 2])).sum().backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        model.zero_grad()
        model[0].sparse = False
        model(torch.tensor([1, 2])).sum().backward()
        optimizer.step()
        assert not torch.equal(model[0].weight, before["0.weight"])


@on_ranks(2)
def test_a_state_dict_that_does_not_fit_changes_nothing():
    twins = Twins(make=ADAMW).train(1)
    dist.all_gather_object(shares := [None, None], twins.optimizer.state_dict())
    with pytest.raises(ValueError, match=f"not the share of rank {twins.rank}.*tightfit.load"):
        twins.optimizer.load_state_dict(shares[1 - twins.rank])
    with pytest.raises(ValueError, match=r"saved groups have \[2\] parameters"):
        twins.optimizer.load_state_dict(ADAMW(nn.Linear(2, 2).parameters()).state_dict())
    with pytest.raises(ValueError, match="the output of an optimizer's state_dict"):
        twins.optimizer.load_state_dict(twins.model.state_dict())
    wrong = shares[twins.rank]
    wrong["param_groups"][0]["lr"] = 5.0
    next(reversed(wrong["state"].values()))["exp_avg"] = torch.zeros(1000)
    with pytest.raises(ValueError, match=r"'exp_avg' of parameter .* has shape \(1000,\)"):
        twins.optimizer.load_state_dict(wrong)
    twins.train().check()
