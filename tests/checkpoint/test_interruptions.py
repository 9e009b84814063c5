"""`save` in a signal handler writes a state of one step, or nothing."""

import signal
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from checkpoint.support import Tied, assert_same, train
from ranks import on_ranks

import tightfit
from tightfit import CheckpointError


@contextmanager
def handled_by(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def send(*_):
    signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("wrap", [lambda optimizer, _: optimizer, tightfit.shard], ids=["plain", "sharded"])
def test_in_an_optimizers_step_the_old_checkpoint_stays(tmp_path, wrap):
    model = Tied()
    optimizer = wrap(torch.optim.AdamW(model.parameters()), model)
    tightfit.save(tmp_path, {"step": 0})
    with handled_by(lambda number, frame: tightfit.save(tmp_path, {"model": model})):
        optimizer.register_step_post_hook(send)
        with pytest.raises(CheckpointError, match=r"signal handler that interrupted.*set a flag"):
            train(model, optimizer, [0])
    assert tightfit.load(tmp_path) == {"step": 0}


def test_a_save_after_ctrl_c_in_a_step_is_written_with_a_warning(tmp_path):
    model = Tied()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_step_post_hook(send)
    with handled_by(signal.default_int_handler), pytest.warns(UserWarning, match="ended an optimizer's step"):
        try:
            train(model, optimizer, [0])
        except KeyboardInterrupt:
            tightfit.save(tmp_path, {"step": 1})
    assert tightfit.load(tmp_path) == {"step": 1}


def test_in_another_save(tmp_path):
    refused = pytest.raises(CheckpointError, match=r"interrupted tightfit\.checkpoint")
    with handled_by(lambda *_: tightfit.save(tmp_path, {})), refused:
        tightfit.save(tmp_path, {"x": torch.ones(1)}, policy=send)


def test_alone_a_forward_does_not_stand_in_the_way_nor_does_a_closure(tmp_path):
    model = Tied()
    model.register_forward_hook(send)
    with handled_by(lambda *_: tightfit.save(tmp_path, {"model": model})):
        train(model, optimizer := torch.optim.SGD(model.parameters(), 1), [0])
    assert_same(tightfit.load(tmp_path)["model"], Tied().state_dict())
    optimizer.step(lambda: tightfit.save(tmp_path, {"step": 1}))
    assert tightfit.load(tmp_path) == {"step": 1}


def test_looking_for_a_handler_keeps_no_tensor_alive(tmp_path):
    def loop(model, steps):
        loss = torch.ones(1)
        alive = weakref.ref(loss)
        tightfit.save(tmp_path, {})
        del loss
        return alive()

    assert loop(None, None) is None


@on_ranks(2)
def test_several_ranks_must_be_between_the_same_steps(tmp_path):
    model = Tied()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with handled_by(lambda *_: tightfit.save(tmp_path, {"model": model})):
        send()
        with model.register_forward_hook(send), pytest.raises(CheckpointError, match=r"interrupted torch\."):
            train(model, optimizer, [0])
        train(model, optimizer, range(dist.get_rank()))
        with pytest.raises(CheckpointError, match=r"model/gain.* differ between the ranks"):
            send()
    assert_same(tightfit.load(tmp_path)["model"], Tied().state_dict())
