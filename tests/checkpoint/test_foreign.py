"""`latest` in folders that other tools have written to."""

import os

import pytest
import torch

import tightfit
from tightfit import CheckpointError

STOCK = ("trainer_state.json", "optimizer.pt", "scheduler.pt")
EARLY, LATE = 10**9, 2**32  # seconds, before and after any save of these tests


def write(parent, name, files=(), time=EARLY):
    for path in [parent / name / file for file in files] or [parent / name]:
        path.parent.mkdir(exist_ok=True)
        path.touch()
        os.utime(path, (time, time))


def test_the_stock_trainers_highest_complete_step(tmp_path):
    write(tmp_path, "checkpoint-9", STOCK, LATE)
    write(tmp_path, "checkpoint-10", STOCK)
    write(tmp_path, "checkpoint-11", STOCK[1:])
    write(tmp_path, "checkpoint-12", [*STOCK, "checkpoint-is-incomplete.txt"])
    assert tightfit.latest(tmp_path) == tmp_path / "checkpoint-10"


@pytest.mark.parametrize(
    ("step", "time", "newest"), [(9, LATE, 9), (9, EARLY, 5), (1, LATE, 5), (5, LATE, 5)]
)
def test_a_stock_checkpoint_wins_only_if_later_in_both_time_and_steps(tmp_path, step, time, newest):
    tightfit.save(tmp_path / "checkpoint-5", {})
    write(tmp_path, f"checkpoint-{step}", STOCK, time)
    assert tightfit.latest(tmp_path) == tmp_path / f"checkpoint-{newest}"


@pytest.mark.parametrize(
    ("times", "newest"),
    [
        ({"best.ckpt": EARLY}, "best.ckpt"),
        ({"epoch=0-step=9.ckpt": LATE, "epoch=1-step=18.ckpt": EARLY}, "epoch=1-step=18.ckpt"),
        (
            {"loss_step=12.5-step=1.ckpt": EARLY, "loss_step=0.5-step=2.ckpt": EARLY},
            "loss_step=0.5-step=2.ckpt",
        ),
        ({"step=9.ckpt": EARLY, "last.ckpt": EARLY}, "last.ckpt"),
    ],
)
def test_lightnings_files(tmp_path, times, newest):
    for name, time in times.items():
        write(tmp_path, name, time=time)
    assert tightfit.latest(tmp_path) == tmp_path / newest


def test_an_order_that_cannot_be_told_is_refused(tmp_path):
    write(tmp_path, "a.ckpt")
    write(tmp_path, "b.ckpt", time=LATE)
    with pytest.raises(CheckpointError, match=r"cannot tell which of a\.ckpt, b\.ckpt in"):
        tightfit.latest(tmp_path)
    tightfit.save(tmp_path / "c.ckpt", {})
    with pytest.raises(CheckpointError, match=r"cannot tell which of b\.ckpt, c\.ckpt in"):
        tightfit.latest(tmp_path)


def test_a_run_that_cannot_be_resumed_does_not_pass_for_none(tmp_path):
    write(tmp_path, "checkpoint-3", ["trainer_state.json", "model.safetensors"])
    with pytest.raises(CheckpointError, match=r"checkpoint-3 without optimizer\.pt"):
        tightfit.latest(tmp_path)


def test_other_formats_get_a_warning(tmp_path):
    write(tmp_path, "step-1.pt")
    write(tmp_path, "step-2", ["__0_0.distcp", ".metadata"])
    with pytest.warns(UserWarning, match=r"step-1\.pt, step-2 may be another tool's"):
        assert tightfit.latest(tmp_path) is None


def test_a_file_of_torch_save_is_not_lightnings_for_its_name(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "ema.ckpt")
    os.utime(tmp_path / "ema.ckpt", (LATE, LATE))
    with pytest.warns(UserWarning, match=r"ema\.ckpt may be another tool's"):
        assert tightfit.latest(tmp_path) is None
    tightfit.save(tmp_path / "step=1.ckpt", {})
    assert tightfit.latest(tmp_path) == tmp_path / "step=1.ckpt"


@pytest.mark.parametrize(("name", "files"), [("checkpoint-9", STOCK), ("best.ckpt", ())])
def test_a_plain_loop_gets_the_checkpoint_that_it_can_load(tmp_path, name, files):
    tightfit.save(tmp_path / "step-5", {})
    write(tmp_path, name, files, LATE)
    with pytest.warns(UserWarning, match=f"may have written {name} later"):
        assert tightfit.latest(tmp_path) == tmp_path / "step-5"


def test_a_plain_loop_may_put_an_optimizers_file_beside_its_checkpoint(tmp_path):
    for name in ("checkpoint-1", "checkpoint-2"):
        tightfit.save(tmp_path / name, {})
    write(tmp_path, "checkpoint-2", ["optimizer.pt"])
    assert tightfit.latest(tmp_path) == tmp_path / "checkpoint-2"


def test_prune_does_not_count_a_checkpoint_that_the_stock_trainer_wrote_over(tmp_path):
    for name in ("checkpoint-1", "checkpoint-2"):
        tightfit.save(tmp_path / name, {})
    write(tmp_path, "checkpoint-2", STOCK[:2])
    tightfit.prune(tmp_path, keep=1)
    assert tightfit.latest(tmp_path) == tmp_path / "checkpoint-1"
