"""`host_budget`. The simulator's count of pinned bytes is the witness."""

import cudasim
import pytest
import torch
from models import Net, plain_net, rows
from twins import actions, both, twins

import tightfit
from tightfit.device import host
from tightfit.memory.budget import Budget
from tightfit.memory.limits import HostLimit, Staged

MiB, GiB = 1 << 20, 1 << 30
ROWS = 1 << 14  # so that each layer's output takes 1 MiB


@pytest.fixture
def most_pinned():
    torch._C._host_emptyCache()  # or a recording would free what earlier tests have left there
    before = cudasim.pinned_bytes()
    cudasim.reset_peak_pinned_bytes()
    return lambda: cudasim.peak_pinned_bytes() - before


def train(model):
    model.zero_grad()
    model(rows(ROWS).cuda()).square().mean().backward()


def offloaded_bytes(model):
    return sum(segment.offloaded_bytes for segment in tightfit.plan_of(model).segments)


def uncaptured(depth):
    return Net(torch.compiler.disable(lambda net, x: net.through(x)), depth)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (plain_net, {"budget": "min"}),
        (plain_net, {"checkpoints": ["layers.*"]}),
        (plain_net, {"budget": "min", "cuda_graphs": True}),
        (uncaptured, {"budget": "min"}),
    ],
    ids=["planned", "manual", "recorded", "uncaptured"],
)
def test_no_more_is_pinned_and_the_rest_stays_or_is_recomputed(make, options, most_pinned):
    model, twin = twins(make(depth=24).cuda(), compile=False, host_budget="5.5MiB", **options)
    for step in range(5):
        both(model, twin, train, captured=make is not uncaptured)
        assert step or 2 * MiB <= offloaded_bytes(model) <= 5.5 * MiB
    assert 2 * MiB <= most_pinned() <= 5.5 * MiB
    assert ("CUDA graph" in actions(model)) == ("cuda_graphs" in options)


@pytest.mark.simulator
def test_forwards_in_flight_share_it(most_pinned):
    def work(model):
        losses = [model(rows(ROWS, seed).cuda()).square().mean() for seed in range(3)]
        losses[0].backward()
        (losses[1] + losses[2]).backward()

    model, twin = twins(plain_net(depth=24).cuda(), "min", compile=False, host_budget="6MiB")
    for each in (train, work, work):
        both(model, twin, each)
    assert 0 < most_pinned() <= 6 * MiB


@pytest.mark.simulator
def test_a_files_buffer_is_within_it(most_pinned, tmp_path):
    model, twin = twins(plain_net(depth=12).cuda(), "min", compile=False, offload=tmp_path, host_budget=MiB)
    both(model, twin, train)
    assert most_pinned() <= MiB < offloaded_bytes(model)


@pytest.mark.simulator
def test_optimizer_state_on_the_host_comes_out_of_it(most_pinned):
    model = plain_net(depth=24, width=256).cuda()
    optimizer = tightfit.shard(torch.optim.AdamW(model.parameters()), model, state_device="cpu")
    x = torch.ones(1024, 256, device="cuda")
    with pytest.raises(tightfit.BudgetError, match=r"state takes 1\d\.\d MiB .* host_budget is 8\.0 MiB"):
        tightfit.fit(model, "min", compile=False, host_budget="8MiB")(x)
    tightfit.fit(model, "min", compile=False, host_budget="18MiB")
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
    assert offloaded_bytes(model) > 0
    assert optimizer.memory().state + offloaded_bytes(model) - 1024 <= most_pinned() <= 18 * MiB


@pytest.mark.cuda
def test_that_state_is_refused_without_offloading_too():
    model = tightfit.fit(
        plain_net(depth=24, width=256).cuda(), compile=False, offload=False, host_budget="8MiB"
    )
    optimizer = tightfit.shard(torch.optim.AdamW(model.parameters()), model, state_device="cpu")
    with pytest.raises(tightfit.BudgetError, match=r"host_budget is 8\.0 MiB"):
        model(torch.ones(8, 256, device="cuda"))
    assert not optimizer.memory().state


@pytest.mark.simulator
def test_state_that_comes_later_takes_the_pools_place(most_pinned):
    model = tightfit.fit(plain_net(depth=24, width=256).cuda(), "min", compile=False, host_budget="18MiB")
    x = torch.ones(1024, 256, device="cuda")
    model(x).sum().backward()
    assert offloaded_bytes(model) > 12 * MiB
    optimizer = tightfit.shard(torch.optim.AdamW(model.parameters()), model, state_device="cpu")
    for _ in range(2):
        model(x).sum().backward()
        optimizer.step()
    assert most_pinned() <= 18 * MiB


@pytest.mark.simulator
def test_fitted_models_share_it_and_release_gives_it_back(most_pinned):
    before = cudasim.pinned_bytes()
    pair = [tightfit.fit(plain_net(depth=24).cuda(), "min", compile=False, host_budget="4MiB") for _ in "ab"]
    for model in pair:
        train(model)
    assert 2 * MiB < most_pinned() <= 4 * MiB
    for model in pair:
        tightfit.release(model)
    assert cudasim.pinned_bytes() - before < MiB


@pytest.mark.cuda
def test_a_refusal_says_when_more_host_memory_would_help():
    model, x = plain_net(depth=64).cuda(), rows(ROWS).cuda()
    floor = tightfit.plan_for(tightfit.fit(model, "min", compile=False), x).floor
    with pytest.raises(tightfit.BudgetError, match=r"raise host_budget, which leaves 1020\.0 KiB"):
        tightfit.fit(model, floor, compile=False, host_budget="1MiB")(x).sum().backward()


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(host, "total_bytes", lambda: 100 * GiB)
    monkeypatch.setattr(host, "available_bytes", lambda: 80 * GiB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")


@pytest.mark.parametrize(
    ("given", "staged", "left"), [(None, 0, 10), (None, 6, 7), (None, 30, 0), ("12GiB", 2, 10), ("5%", 0, 5)]
)
def test_what_is_left_for_offloading(machine, monkeypatch, given, staged, left):
    limit = HostLimit(Budget.parse(given, "host_budget"))
    assert limit.offload_bytes(Staged(0, staged * GiB), 0) == left * GiB
    monkeypatch.setattr(host, "available_bytes", lambda: 40 * GiB)  # it has been taken
    assert limit.offload_bytes(Staged(staged * GiB, staged * GiB), 0) == left * GiB


def test_more_than_the_host_has_is_cut_down_with_a_warning(machine):
    with pytest.warns(UserWarning, match="host_budget is 50.00 GiB, but the host .* only 18.00 GiB"):
        assert HostLimit(Budget(50 * GiB)).offload_bytes(Staged(), 0) == 18 * GiB


@pytest.mark.parametrize("given", ["min", "lots", "0%", "101%", -1, 0.5, True])
def test_a_bad_value_is_named(given):
    with pytest.raises((TypeError, ValueError), match="fit: host_budget"):
        tightfit.fit(plain_net(), host_budget=given)


def test_on_the_cpu_it_has_nothing_to_limit(tmp_path):
    model, twin = twins(plain_net(depth=8), "min", offload=tmp_path, host_budget="1KiB")
    both(model, twin, lambda each: each(rows(512)).square().mean().backward())
    assert offloaded_bytes(model) > 1024
