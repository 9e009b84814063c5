"""The allocator runs out inside a step, as when another program takes part of the card."""

import contextlib
import pickle

import cudasim
import models
import pytest
import torch
from models import Net, plain_net, rows
from torch import nn
from torch.nn import functional as F
from twins import assert_same_state, both, step_of, twins

import tightfit
from tightfit.variants.variant import Traced

MiB = 1 << 20
pytestmark = pytest.mark.filterwarnings("ignore:fit. cuda.0 ran out of memory")


def test_a_refusal_is_torchs_own_error_for_running_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError) as refused:
        tightfit.fit(plain_net(), "1KiB")(rows())
    copy = pickle.loads(pickle.dumps(refused.value))
    assert (type(copy), copy.budget, copy.args) == (tightfit.BudgetError, 1024, refused.value.args)


@pytest.fixture
def failing(monkeypatch):
    """Makes the segments' passes with these numbers fail, after they have drawn and freed their inputs."""
    state = {"count": 0, "numbers": ()}

    def patch(name):
        plain = getattr(Traced, name)

        def run(*args):
            result = plain(*args)
            state["count"] += 1
            if state["count"] in state["numbers"]:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return result

        monkeypatch.setattr(Traced, name, run)

    def arm(*numbers):
        """Returns how many passes have run since the last call."""
        count = state["count"]
        state.update(count=0, numbers=numbers)
        return count

    patch("forward")
    patch("backward")
    return arm


def broken_in_two():
    def forward(net, x):
        x = F.dropout(net.norm(net.through(x, 0, 3)), 0.2)
        torch._dynamo.graph_break()
        return net.through(x + net.through(x, 3, 5), 5)

    return Net(forward, depth=7, norm=nn.BatchNorm1d(16)), models.squared(4096, 16)


@pytest.mark.cuda
@pytest.mark.parametrize("budget", ["4GiB", "min"])
@pytest.mark.parametrize("family", [models.gpt2, models.unet, broken_in_two])
def test_wherever_a_segment_runs_out_the_step_has_eagers_result_or_is_refused(family, budget, failing):
    model, loss_of = family()
    (model, twin), step = twins(model.cuda(), budget, compile=False), step_of(loss_of)
    both(model, twin, step, tolerance=2e-3)
    failing()
    both(model, twin, step, tolerance=2e-3)
    passes, refusals = failing(), 0
    for number in range(1, passes + 1):
        tightfit.api._state(model, "test").memory.limits.clear()  # or each try would start lower
        failing(number)
        try:
            both(model, twin, step, tolerance=2e-3)
        except tightfit.BudgetError:
            refusals += 1
            twin.load_state_dict(model.state_dict())  # its forward has advanced the statistics
        assert failing() >= number
    both(model, twin, step, tolerance=2e-3)
    assert passes >= 6 and refusals <= 1  # a program's first segment gives up its input as it goes


@pytest.mark.cuda
@pytest.mark.parametrize("first", [1, 3, 7, 9])
def test_a_second_shortage_is_a_refusal_after_which_the_model_trains(first, failing):
    model, loss_of = models.mlp()
    (model, twin), step = twins(model.cuda(), "4GiB", compile=False), step_of(loss_of)
    both(model, twin, step)
    failing(first, first + 1)
    with pytest.raises(tightfit.BudgetError, match=r"ran out of memory within .* zero them") as refused:
        step(model)
    assert refused.value.needed > refused.value.budget
    assert type(refused.value.__cause__) is torch.OutOfMemoryError
    failing()
    both(model, twin, step)


RUNS = []


@torch.library.custom_op("tightfit_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    RUNS.append(1)
    return torch.full_like(x, len(RUNS))


counted.register_fake(torch.empty_like)


@pytest.mark.cuda
def test_a_custom_operator_is_not_run_again(failing):
    model = Net(lambda net, x: (net.through(x) * counted(x)).sum(), depth=1).cuda()
    tightfit.fit(model, "4GiB", compile=False)
    model(rows().cuda()).backward()
    RUNS.clear()
    failing(1)
    with pytest.raises(tightfit.BudgetError):
        model(rows().cuda())
    assert len(RUNS) == 1


@pytest.mark.cuda
def test_shortages_that_come_again_and_again_cut_the_budget_only_so_far(failing):
    model, x = tightfit.fit(with_loss(4), "4GiB", compile=False), rows().cuda()
    for _ in range(8):
        failing(1)
        model(x).backward()
    assert 0.84 * 4096 * MiB < tightfit.plan_of(model).budget < 0.9 * 4096 * MiB


@contextlib.contextmanager
def leaving(nbytes):
    """Another program takes all but this much. Yields what counts the shortages from then on."""
    torch.cuda.empty_cache()
    ballast, reserved = [], torch.cuda.memory_reserved()
    while torch.cuda.memory_reserved() == reserved:  # fill the gaps that earlier tests have left
        ballast.append(torch.empty(2 * MiB, dtype=torch.uint8, device="cuda"))
    ballast.pop()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats()["num_ooms"]
    with cudasim.occupying(torch.cuda.mem_get_info()[0] - nbytes):
        yield lambda: torch.cuda.memory_stats()["num_ooms"] - before


def with_loss(depth):
    return Net(lambda net, x: net.through(x).square().mean(), depth).cuda()


@pytest.fixture
def settled():
    """A fitted model that keeps over 300 MiB, eager's gradients for it, and its input."""
    model, twin = twins(with_loss(40), compile=False, offload=False)
    x = rows(1 << 17).cuda()
    for each in (twin, model):
        each.zero_grad()
        each(x).backward()
    model.zero_grad()
    return model, twin, x


@pytest.mark.simulator
def test_when_another_program_takes_memory_the_step_goes_on_and_later_ones_do_not_run_out(settled):
    model, twin, x = settled
    with leaving(280 * MiB) as shortages:
        with pytest.warns(UserWarning, match="ran out of memory .* now planned for"):
            model(x).backward()
        assert_same_state(model, twin)
        model.zero_grad()
        model(x).backward()
        assert shortages() == 1
    assert_same_state(model, twin)


@pytest.mark.simulator
def test_when_it_takes_memory_between_forward_and_backward(settled):
    model, twin, x = settled
    loss = model(x)
    with leaving(0) as shortages:
        loss.backward()
        assert shortages() == 1
    assert_same_state(model, twin)


@pytest.mark.simulator
def test_when_it_takes_nearly_all_the_step_is_refused_until_it_has_gone(settled):
    model, twin, x = settled
    with leaving(20 * MiB):
        for _ in range(2):
            with pytest.raises(tightfit.BudgetError):
                model(x).backward()
    model(x).backward()
    assert_same_state(model, twin)


@pytest.mark.simulator
def test_uncaptured_code_that_runs_out_gets_the_room_of_what_can_be_recomputed():
    @torch.compiler.disable
    def tail(loss, crowd):
        with leaving(0) if crowd else contextlib.nullcontext():
            return loss.expand(1 << 24).sin().mean()

    net = Net(lambda net, x, crowd: tail(net.body(x), crowd), depth=0, body=with_loss(16))
    (model, twin), x = twins(net, compile=False, offload=False), rows(1 << 17).cuda()
    for _ in range(2):
        both(model, twin, lambda each: each(x, False).backward())
    shortages = torch.cuda.memory_stats()["num_ooms"]
    both(model, twin, lambda each: each(x, each is model).backward())
    assert torch.cuda.memory_stats()["num_ooms"] > shortages
