"""Staging on real GPUs, and on streams that are simulated to run as late as they are allowed to."""

import io
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from peak import peak_growth
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zero.twins import ADAMW, SGD, MasterWeights, Net, Twins, layouts

import tightfit
from tightfit.device.staging import Staging, staging_for

CPU = torch.device("cpu")


class LateStream(TorchDispatchMode):
    """Carries out a copy only when someone waits for it. Until then its target holds NaN."""

    def __init__(self):
        super().__init__()
        self.copies, self.finished, self.fenced = [], 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.copy_.default and self.fenced
        self.copies.append(args[:2])
        return args[0].fill_(torch.nan)

    def wait_stream(self, _):
        self.fenced = True

    def wait_event(self, event):
        event.synchronize()


class LateEvent:
    def record(self, stream):
        self.stream, self.position, stream.fenced = stream, len(stream.copies), False

    def synchronize(self):
        stream = self.stream
        for target, source in stream.copies[stream.finished : self.position]:
            target.copy_(source)
        stream.finished = max(stream.finished, self.position)


@contextmanager
def late_streams():
    """Make `state_device="cpu"` stage from the CPU to the CPU. Yields the upload and download streams."""
    streams = [LateStream(), LateStream()]
    backend = mock.Mock(
        Stream=iter(streams).__next__,
        Event=LateEvent,
        stream=lambda stream: stream,
        current_stream=lambda _: LateStream(),
    )
    with mock.patch("torch.get_device_module", return_value=backend):
        staging = Staging(CPU)
    with mock.patch("tightfit.zero.optimizer.staging_for", return_value=staging):
        yield streams


@layouts
@pytest.mark.parametrize("make", [SGD, ADAMW, partial(ADAMW, fused=True), torch.optim.Adagrad])
def test_staged_state_trains_alike(make, layout):
    with late_streams() as (uploads, downloads):
        twins = Twins(make=make, layout=layout, state_device="cpu").train()
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.train().check()
    assert uploads.finished == len(uploads.copies) > 0
    assert downloads.finished == len(downloads.copies) > 0
    assert twins.optimizer._footprint().settled_bytes == 0


def test_the_next_bucket_arrives_and_the_last_one_leaves_during_an_update():
    pending = []

    class Watched(torch.optim.SGD):
        def step(self):
            pending.append([len(stream.copies) > stream.finished for stream in streams])
            super().step()

    with late_streams() as streams:
        twins = Twins(make=partial(Watched, momentum=0.9), layout="slices", state_device="cpu").train(1)
    twins.backward()
    pending.clear()
    twins.optimizer.step()
    assert pending == [[True, False], *[[True, True]] * 3, [False, True]]


def test_staged_master_weights_train_and_can_be_saved():
    with late_streams():
        twins = Twins(lambda: Net(torch.bfloat16), state_device="cpu")
    reference = MasterWeights(twins.model, SGD)
    for seed in range(3):
        twins.model(seed).backward()
        twins.step()
        reference.step([seed], ranks=1)
        torch.save(twins.optimizer.state_dict(), file := io.BytesIO())
        twins.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert reference.check(twins.model, twins.optimizer)


def test_an_unknown_optimizer_is_not_staged_on_a_guess():
    class Custom(torch.optim.SGD):
        pass

    with late_streams(), pytest.raises(ValueError, match="state_device needs Custom to step one bucket"):
        Twins(make=Custom, state_device="cpu")


def test_host_tensors_do_not_overlap():
    staging = Staging(CPU)
    forms = [
        ((3, 5), torch.bfloat16),
        ((0,), torch.float32),
        ((1000,), torch.float64),
        ((1,), torch.uint8),
    ] * 20
    tensors = [staging.allocate(*form).fill_(index) for index, form in enumerate(forms)]
    for index, (tensor, (shape, dtype)) in enumerate(zip(tensors, forms, strict=True)):
        torch.testing.assert_close(tensor, torch.full(shape, index, dtype=dtype))
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@pytest.mark.parametrize("home", [None, "cpu", CPU])
def test_state_that_is_on_the_device_already_is_not_staged(home):
    assert staging_for(CPU, home, "state_device") is None


@pytest.mark.cuda
@layouts
def test_on_a_gpu_state_is_pinned_and_visits_a_few_buckets_at_a_time(layout):
    Twins(lambda: Net().cuda(), ADAMW, layout=layout, state_device="cpu").train().check()
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(64))).cuda()
    optimizer = tightfit.shard(
        ADAMW(model.parameters()), layout=layout, bucket_size="2MiB", state_device="cpu"
    )
    for _ in range(2):
        model(torch.ones(512, device="cuda")).sum().backward()
        foreseen = optimizer._footprint().step_bytes
        assert peak_growth(optimizer.step, "cuda") <= foreseen + 2**20 < optimizer.memory().state / 4
    assert all(record.value.is_pinned() for record in optimizer._local_state() if record.global_shape)
