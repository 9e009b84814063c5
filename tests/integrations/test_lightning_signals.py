"""Signals that arrive in the middle of a step, on one rank or on each at another moment."""

import os
import signal
from contextlib import suppress
from unittest import mock

import models
import pytest
import torch.distributed as dist
from integrations.jobs import assert_same_weights, launched, weights_of
from integrations.test_lightning import Regression, loader, trainer_for
from lightning.pytorch.callbacks import Callback, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from ranks import shared
from torch.utils.data import DataLoader

import tightfit
from tightfit.integrations.lightning import TightfitStrategy


class Signalled(Regression):
    """`moments` has, by rank, the hook and the number of its call in which `number` arrives."""

    def __init__(self, number=None, moments=()):
        super().__init__()
        self.number, self.moment = number, dict(moments).get(dist.get_rank() if moments else None)
        self.calls = []

    def passing(self, hook):
        self.calls.append(hook)
        if (hook, self.calls.count(hook)) == self.moment:
            signal.raise_signal(self.number)

    def on_before_backward(self, loss):
        self.passing("backward")

    def on_before_optimizer_step(self, optimizer):
        self.passing("step")

    def on_validation_batch_start(self, batch, batch_idx):
        self.passing("validation")


def fit(folder, module, resume=None, **options):
    """An epoch has 2 steps of 2 batches each, and a validation of 4 batches."""
    options = {"callbacks": [], "enable_checkpointing": False, "num_sanity_val_steps": 0} | options
    with launched():
        trainer = trainer_for(folder, TightfitStrategy(), default_root_dir=folder, **options)
        trainer.fit(module, loader(trainer), loader(trainer), ckpt_path=resume)
    return weights_of(module)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("whole"), Signalled())


def assert_resumes(path, step, expected):
    assert tightfit.load(path)["lightning"]["global_step"] == step
    assert_same_weights(fit(path.parent, Signalled(), path), expected, 1e-6)


def under_slurm(folder, moments):
    rank = str(dist.get_rank())
    slurm = {
        "JOB_ID": "7",
        "NTASKS": "2",
        "NTASKS_PER_NODE": "2",
        "PROCID": rank,
        "LOCALID": rank,
        "NODEID": "0",
    }
    with (
        mock.patch.dict(os.environ, {f"SLURM_{name}": value for name, value in slurm.items()}),
        mock.patch.object(signal_connector, "call", return_value=0) as scontrol,
    ):
        fit(folder, Signalled(signal.SIGUSR1, moments), plugins=[SLURMEnvironment()])
    return scontrol.call_count


@pytest.mark.parametrize(
    "moments",
    [
        {0: ("backward", 3), 1: ("step", 2)},
        {1: ("backward", 4)},
        {0: ("validation", 2)},
    ],
    ids=["each at another moment", "one rank", "in a validation"],
)
def test_slurms_requeue_saves_once_at_the_steps_end(uninterrupted, tmp_path, moments):
    assert shared(2).run(under_slurm, tmp_path, moments) == [1, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["hpc_ckpt_1.ckpt"]
    assert_resumes(tmp_path / "hpc_ckpt_1.ckpt", 2, uninterrupted)


def stopped(folder, number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    with suppress(SystemExit), mock.patch("lightning.pytorch.trainer.call.signal"):  # which ignores Ctrl-C
        saving = {"callbacks": [OnExceptionCheckpoint(folder)], "enable_checkpointing": True}
        fit(folder, Signalled(number, {1: ("backward", 3)}), **saving)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_save_on_being_stopped_is_of_a_whole_step(uninterrupted, tmp_path, number):
    shared(2).run(stopped, tmp_path, number)
    assert_resumes(tmp_path / "on_exception.ckpt", 2, uninterrupted)


class Handling(Callback):
    """Its second handler passes the signal on to the first."""

    def on_train_start(self, trainer, module):
        signal.signal(signal.SIGUSR2, lambda *_: trainer.save_checkpoint(f"{trainer.default_root_dir}/own"))

    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index) == (0, 1):
            first = signal.signal(signal.SIGUSR2, lambda *given: first(*given))


def with_own_handler(folder):
    fit(folder, Signalled(signal.SIGUSR2, {0: ("step", 2)}), callbacks=[Handling()])
    return signal.getsignal(signal.SIGUSR2)


def test_the_users_own_handler_waits_too(uninterrupted, tmp_path):
    assert shared(2).run(with_own_handler, tmp_path) == [signal.SIG_DFL] * 2
    assert_resumes(tmp_path / "own", 2, uninterrupted)


class Overestimated(list):
    """Batches of rows, as from a sampler that packs them and can only guess how many there will be."""

    def __len__(self):
        return 4


class Uneven(Signalled):
    def validation_step(self, x):
        """It logs nothing, since a rank may have no batch."""


def validating_unevenly(folder, kind, counts):
    module = Uneven(signal.SIGUSR2, {1: ("validation", 3)})
    module.allow_zero_length_dataloader_with_multiple_devices = 0 in counts
    batches = kind([row] for row in range(counts[dist.get_rank()]))
    options = {"enable_checkpointing": False, "num_sanity_val_steps": 0, "max_epochs": 2}
    with launched():
        trainer = trainer_for(
            folder, TightfitStrategy(), default_root_dir=folder, callbacks=[Handling()], **options
        )
        trainer.fit(module, loader(trainer), DataLoader(models.rows(4), batch_sampler=batches))


@pytest.mark.parametrize(("kind", "counts"), [(list, (3, 4)), (Overestimated, (2, 4)), (list, (0, 4))])
def test_ranks_may_validate_on_different_numbers_of_batches(tmp_path, kind, counts):
    shared(2).run(validating_unevenly, tmp_path, kind, counts)
    assert tightfit.load(tmp_path / "own")["lightning"]["global_step"] == 3
