"""Real ranks, against one process that trains without a break."""

import os
import random
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoint.support import Tied, assert_same, contents, data_files, flip, tensor_bytes, train
from ranks import shared
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tightfit
from tightfit import CheckpointError


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def on(ranks, work, *args):
    return [work(*args)] if ranks == 1 else shared(ranks).run(work, *args)


def build(how, seed, kind):
    model = Tied(seed)
    if how == "ddp":
        model = DistributedDataParallel(model)
    elif how == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "lr": 0.02 / ndim} for ndim in (1, 2)
    ]
    optimizer = getattr(torch.optim, kind)(groups)
    if how in ("whole", "ordered", "slices"):
        optimizer = tightfit.shard(optimizer, model, layout=how, bucket_size=200)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def leg(folder, how, stop, kind="AdamW"):
    """Resume from the latest checkpoint, if any, and train until step `stop`."""
    rank, ranks = place()
    previous = tightfit.latest(folder)
    state = build(how, stop if previous else 0, kind)
    start = tightfit.load(previous, state)["step"] if previous else 0
    train(steps=range(start, stop), rank=rank, ranks=ranks, **state)
    policy = tightfit.MaxShardSize(100) if stop % 2 else None
    handle = tightfit.save(folder / str(stop), {**state, "step": stop}, policy=policy, background=stop > 3)
    # Collectives of training's own, while the save may still be talking to the other ranks.
    train(steps=[99], rank=rank, ranks=ranks, **state)
    handle.wait()
    tightfit.prune(folder, keep=1)


@pytest.mark.parametrize(
    ("kind", "legs"),
    [
        ("AdamW", [(2, "slices"), (3, "slices"), (1, "slices")]),
        ("AdamW", [(2, "whole"), (3, "slices"), (1, "plain")]),
        ("AdamW", [(1, "plain"), (3, "ordered"), (2, "ddp")]),
        ("AdamW", [(2, "slices"), (3, "fsdp"), (2, "whole")]),
        ("AdamW", [(3, "fsdp"), (2, "fsdp"), (1, "plain")]),
        ("Adafactor", [(2, "whole"), (3, "whole"), (1, "plain")]),
    ],
    ids=str,
)
def test_resuming_on_other_ranks_equals_an_uninterrupted_run(tmp_path, kind, legs):
    for number, (ranks, how) in enumerate(legs, 1):
        on(ranks, leg, tmp_path, how, 3 * number, kind)
    expected = build("plain", 0, kind)
    train(steps=range(9), **expected)
    assert [path.name for path in tmp_path.iterdir()] == ["9"]
    loaded = tightfit.load(tmp_path / "9")
    torch.testing.assert_close(loaded["model"], expected["model"].state_dict(), rtol=0, atol=1e-5)
    moments = {name: expected["optimizer"].state[p] for name, p in expected["model"].named_parameters()}
    torch.testing.assert_close(loaded["optimizer"]["state"], moments, rtol=1e-4, atol=1e-5)


def bf16_round_trip(source, destination, layout):
    model = Tied(source is not None).bfloat16()
    optimizer = tightfit.shard(torch.optim.AdamW(model.parameters()), model, layout=layout, bucket_size=200)
    state = {"model": model, "optimizer": optimizer}
    if source is None:
        train(model, optimizer, range(3), None, *place())
    else:
        tightfit.load(source, state)
    tightfit.save(destination, state)


def test_resharding_master_weights_changes_no_bit(tmp_path):
    on(2, bf16_round_trip, None, tmp_path / "a", "slices")
    on(3, bf16_round_trip, tmp_path / "a", tmp_path / "b", "whole")
    on(3, bf16_round_trip, tmp_path / "b", tmp_path / "c", "slices")
    first, last = tightfit.load(tmp_path / "a"), tightfit.load(tmp_path / "c")
    master = first["optimizer"]["state"]["embedding.weight"]["master_weight"]
    assert not torch.equal(master, master.bfloat16().float())
    assert_same(last["model"], first["model"])
    torch.testing.assert_close(last["optimizer"]["state"], first["optimizer"]["state"], rtol=0, atol=0)


def io_bytes(field):
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())[field])


def big():
    torch.manual_seed(0)
    return {"large": torch.randn(3000, 1024), "small": [torch.randn(100) for _ in range(9)]}


def save_replicas(folder):
    state, before = big(), io_bytes("wchar")
    tightfit.save(folder, state)
    return io_bytes("wchar") - before


def load_a_third(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, zeros

    target = zeros(3000, 1024, device_mesh=init_device_mesh("cpu", (3,)), placements=[Shard(0)])
    tightfit.load(folder, {"large": target})  # the first one also reads modules that torch imports late
    target.to_local().zero_()
    before = io_bytes("rchar")
    tightfit.load(folder, {"large": target})
    read = io_bytes("rchar") - before
    assert_same(target.to_local(), big()["large"].chunk(3)[dist.get_rank()])
    return read


def test_each_rank_writes_and_reads_only_its_share(tmp_path):
    total = 3000 * 1024 * 4 + 9 * 400
    written = on(2, save_replicas, tmp_path)
    assert len(data_files(tmp_path)) == 2
    assert sum(map(tensor_bytes, data_files(tmp_path))) == total
    assert all(0.49 * total < count < 0.51 * total for count in written)
    assert_same(tightfit.load(tmp_path), big())
    # Whole blocks are read, to check them: up to one more at each end.
    assert all(0.33 * total < count < total / 3 + (2 << 20) for count in on(3, load_a_third, tmp_path))


def own_state(rank):
    norm = nn.BatchNorm1d(2)
    norm(torch.full((2, 2), float(rank)))
    return {
        "norm": norm,
        "generator": torch.Generator().manual_seed(rank),
        "python": random.Random(rank).getstate(),
        "data": {"position": 10 * rank, "epoch": 1, "buffer": torch.arange(rank)},
    }


def save_own_state(folder):
    tightfit.save(folder, own_state(dist.get_rank()))


def load_own_state(folder):
    into, expected = own_state(7), own_state(dist.get_rank() % 2)
    into["data"]["buffer"] = None
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        loaded = tightfit.load(folder, into)
    assert_same(into["norm"].state_dict(), expected["norm"].state_dict())
    assert_same(into["generator"].get_state(), expected["generator"].get_state())
    assert_same([loaded["python"], loaded["data"]], [expected["python"], expected["data"]])
    return [str(warning.message) for warning in warned]


def test_what_differs_between_ranks_is_kept_for_each(tmp_path):
    on(2, save_own_state, tmp_path)
    assert on(2, load_own_state, tmp_path) == [[], []]
    (warning,) = on(3, load_own_state, tmp_path)[2]
    assert "norm/running_mean, generator, python, data/position, data/buffer differed" in warning
    assert "rank 2 of 3 takes the values of rank 0" in warning


def pipeline_stage(folder):
    def stage(seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict({f"stage{dist.get_rank()}": nn.Linear(2, 3 + dist.get_rank())})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    first, second = stage(0), stage(1)
    sum(parameter.square().sum() for parameter in first["model"].parameters()).backward()
    first["optimizer"].step()
    tightfit.save(folder, first)
    tightfit.load(folder, second)
    for name in first:
        assert_same(second[name].state_dict(), first[name].state_dict())
    return first["model"].state_dict()


def test_ranks_may_hold_different_parts_of_a_model(tmp_path):
    first, second = on(2, pipeline_stage, tmp_path)
    assert_same(tightfit.load(tmp_path, {"model": None})["model"], first | second)


def failing_call(folder, fault):
    """Go wrong on rank 1 only, and return what this rank was told."""
    bad = dist.get_rank() == 1
    state = {"x": torch.full((100_000,), 2.0), "step": 2}
    path, options, fsync = folder, {"background": fault == "background disk"}, os.fsync

    def broken(descriptor):
        raise OSError("the disk is on fire")

    if bad and fault == "value":
        state["oops"] = object()
    elif bad and fault == "path":
        path = folder / "elsewhere"
    elif bad and fault == "policy":
        options["policy"] = lambda pieces: [
            [replace(p, offset=(0 if p.offset[0] else 50_000,)) for p in pieces]
        ]
    elif bad and "disk" in fault:
        os.fsync = broken
    elif bad and fault == "shape":
        state["x"] = torch.full((5,), 2.0)
    try:
        with pytest.raises(CheckpointError) as caught:
            if fault == "shape" or (bad and fault == "call"):
                tightfit.load(path, state)
            else:
                tightfit.save(path, state, **options).wait()
    finally:
        os.fsync = fsync
    assert state["step"] == 2 and state["x"].eq(2).all()
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("value", "oops is a"),
        ("path", "every rank must save to one path"),
        ("policy", "not inside one of the pieces that this rank was given"),
        ("disk", "the disk is on fire"),
        ("background disk", "the disk is on fire"),
        ("shape", "x has the shape [5] here"),
        ("call", "all must make the same calls"),
    ],
)
def test_a_failure_on_one_rank_raises_on_all_and_loses_nothing(tmp_path, fault, message):
    tightfit.save(tmp_path, {"x": torch.ones(100_000), "step": 1})
    before = contents(tmp_path)
    (told,) = set(on(3, failing_call, tmp_path, fault))
    assert message in told
    assert contents(tmp_path) == before


def interrupted_then_saved(folder, who):
    def policy(pieces):
        if dist.get_rank() == who:
            raise KeyboardInterrupt
        return [pieces]

    with pytest.raises(KeyboardInterrupt if dist.get_rank() == who else CheckpointError):
        tightfit.save(folder, {"step": 1}, policy=policy)
    tightfit.save(folder, {"step": 2})


@pytest.mark.parametrize("who", [0, 1])
def test_a_job_can_still_save_after_an_interrupted_save(tmp_path, who):
    on(2, interrupted_then_saved, tmp_path, who)
    assert tightfit.load(tmp_path) == {"step": 2}


def load_damaged(folder):
    with pytest.raises(CheckpointError) as caught:
        load_a_third(folder)
    return str(caught.value)


def test_damage_that_one_rank_reads_raises_on_all(tmp_path):
    tightfit.save(tmp_path, {"large": big()["large"]})
    (path,) = data_files(tmp_path)
    flip(path, -1)
    (told,) = set(on(3, load_damaged, tmp_path))
    assert told.startswith(f"on rank 2: {path} is damaged")


def save_in_separate_folders(parent):
    here = os.getcwd()
    (parent / str(dist.get_rank())).mkdir()
    os.chdir(parent / str(dist.get_rank()))
    try:
        with pytest.raises(CheckpointError, match="every rank must see the same folder"):
            tightfit.save("run", big())
    finally:
        os.chdir(here)


def test_ranks_without_a_shared_disk_commit_nothing(tmp_path):
    on(2, save_in_separate_folders, tmp_path)
    assert tightfit.latest(tmp_path / "0") is None


def replicas_on_gpus(folder):
    device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    state = {"same": big()["large"].to(device), "own": torch.full((3,), dist.get_rank(), device=device)}
    tightfit.save(folder, state, background=True).wait()
    into = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    tightfit.load(folder, into)
    assert_same(into, state)


@pytest.mark.cuda
def test_replicas_on_gpus_are_written_once(tmp_path):
    on(2, replicas_on_gpus, tmp_path)
    assert sum(map(tensor_bytes, data_files(tmp_path))) == big()["large"].nbytes + 2 * 24


def load_alone(folder):
    return tightfit.load(folder)["step"] if dist.get_rank() else None


def test_one_rank_may_load_whole_tensors_alone(tmp_path):
    tightfit.save(tmp_path, {"step": 4})
    assert on(2, load_alone, tmp_path) == [None, 4]
