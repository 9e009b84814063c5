"""The margin that a fitted model learns from an allocator, which is played here by a number."""

import models
import pytest

import tightfit
from tightfit.device.cpu import Cpu


@pytest.fixture
def peak_after(monkeypatch):
    """Runs a step whose backward sets the allocator's record, and returns the next step's planned peak."""
    model, x = tightfit.fit(models.Net(lambda net, x: net.through(x).sum()), "1GiB"), models.random(512, 16)
    record = [0]
    monkeypatch.setattr(Cpu, "high_water_bytes", lambda backend: record[0])

    def run(nbytes):
        given = x.clone().requires_grad_()
        given.register_hook(lambda _: record.__setitem__(0, max(record[0], nbytes)))
        for _ in range(2):
            model(given).backward()
        return tightfit.plan_of(model).peak

    return run


def test_what_a_step_took_beyond_its_plan_is_set_aside_from_then_on(peak_after):
    planned = peak_after(0)
    assert peak_after(planned - 1) == planned
    assert peak_after(planned + 1000) == planned + 1000
    assert peak_after(0) == planned + 1000


def test_one_spike_takes_at_most_a_tenth(peak_after):
    planned = peak_after(0)
    assert peak_after(5 * planned) == planned + planned // 10


def test_a_step_that_compiles_teaches_nothing(peak_after):
    after_a_spike = peak_after(1 << 29)
    fresh = tightfit.fit(models.Net(lambda net, x: net.through(x).sum()), "1GiB")
    for _ in range(2):
        fresh(models.random(512, 16).requires_grad_()).backward()
    assert after_a_spike == pytest.approx(tightfit.plan_of(fresh).peak, rel=0.01)
