"""Every tiled variant against eager."""

import models
import pytest
import torch
from models import Net, random
from torch import nn
from torch.nn import functional as F
from twins import actions, both, relative_error, step_of, twins

import tightfit
from tightfit.planner import choose
from tightfit.planner.chain import Group

CLASSES = 300
FEATURES = random(3, 111, 16)
LABELS = models.tokens(3, 111, vocabulary=CLASSES).where(random(3, 111) < 1, -100)
WEIGHTS = random(CLASSES).abs()


@pytest.fixture(params=["late", "early"])
def forced(request, monkeypatch):
    """Makes the planner take one kind of tiled variant wherever there is one."""

    def schedule(chain):
        def choice(call):
            tiled = [index for index, option in enumerate(call.options) if "tile" in option.name]
            return (tiled[0] if request.param == "late" else tiled[-1]) if tiled else 0

        return tuple(Group(index, (choice(call),)) for index, call in enumerate(chain.calls))

    monkeypatch.setattr(choose, "keep_everything", schedule)


def flat_loss(logits, **options):
    return F.cross_entropy(logits.view(-1, CLASSES), LABELS.view(-1), **options)


HEADS = {
    "plain": lambda net, h: flat_loss(net.head(h)),
    "shifted logits": lambda net, h: F.cross_entropy(
        net.head(h)[..., :-1, :].contiguous().view(-1, CLASSES), LABELS[:, 1:].reshape(-1)
    ),
    "capped, scaled and divided": lambda net, h: (
        flat_loss((torch.tanh(net.head(h) / 3) * 3).double(), reduction="sum") / (LABELS > 0).sum()
    ),
    "weighted and smoothed": lambda net, h: flat_loss(net.head(h), weight=WEIGHTS, label_smoothing=0.1),
    "another ignored label": lambda net, h: F.cross_entropy(
        net.head(h).flatten(0, 1), LABELS.clamp_min(7).flatten(), ignore_index=7
    ),
    "unreduced, classes second": lambda net, h: (
        F.cross_entropy(net.head(h).transpose(1, 2), LABELS, reduction="none").square().mean()
    ),
    "tied, by matmul": lambda net, h: flat_loss((h + net.head.weight[0]) @ net.head.weight.T),
    "frozen": lambda net, h: flat_loss(F.linear(h, net.head.weight.detach())),
}


def headed(head):
    return Net(lambda net, x: head(net, net.through(x)), depth=1, head=nn.Linear(16, CLASSES))


def train(model, x=FEATURES):
    model.zero_grad()
    loss = model(x)
    (loss * 3).backward()
    return loss


def is_tiled(model):
    return any("tile" in action for action in actions(model))


@pytest.mark.parametrize("name", HEADS)
def test_head_matches_eager(name, forced):
    model, twin = twins(headed(HEADS[name]))
    for _ in range(2):
        both(model, twin, train, tolerance=1e-5)
    assert is_tiled(model)


def test_a_compiled_head_matches_eager_with_no_third_copy_of_the_logits():
    model, twin = twins(headed(HEADS["weighted and smoothed"]), checkpoints=[], compile=True)
    for _ in range(2):
        both(model, twin, train, tolerance=1e-5)
    assert tightfit.plan_of(model).peak < 3 * LABELS.numel() * CLASSES * 4


def test_labels_that_are_all_ignored(forced):
    ignored = torch.full((333,), -100)
    model = tightfit.fit(headed(lambda net, h: F.cross_entropy(net.head(h).view(-1, CLASSES), ignored)))
    for _ in range(2):
        assert train(model).isnan()
        assert not model.head.weight.grad.any()
    assert is_tiled(model)


def test_a_retained_graph_gives_the_same_gradients_twice(forced):
    def work(model):
        loss = model(FEATURES)
        (loss * 2).backward(retain_graph=True)
        (loss * 5).backward()

    model, twin = twins(headed(HEADS["plain"]))
    for _ in range(2):
        both(model, twin, work)


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_accurate_as_untiled(forced, autocast):
    exact = headed(lambda net, h: flat_loss(net.head(h).float()))
    model, twin = twins(exact if autocast else exact.bfloat16())
    exact = headed(HEADS["plain"]).double()
    exact.load_state_dict(model.state_dict())
    x = FEATURES.bfloat16().to(models.like(model))
    train(exact, x.double())
    for each in (model, model, twin):
        each.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = each(x)
        (loss * 3).backward()
    assert is_tiled(model)
    for ours, theirs, truth in zip(model.parameters(), twin.parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad, truth.grad) < 1.25 * relative_error(theirs.grad, truth.grad)


@pytest.mark.parametrize(
    "head",
    [
        lambda net, h: flat_loss(net.head(h).cumsum(1)),
        lambda net, h: flat_loss(net.head(h).flip(1)),
        lambda net, h: flat_loss(F.dropout(net.head(h))),
        lambda net, h: flat_loss(logits := net.head(h)) + logits.logsumexp(-1).mean(),
    ],
)
def test_a_head_that_mixes_rows_or_is_read_twice_is_left_whole(head):
    model, twin = twins(headed(head), "min")
    both(model, twin, train)
    assert not is_tiled(model)


@pytest.mark.parametrize("forced", ["late"], indirect=True)
def test_an_mlp_is_tiled(forced):
    def block(net, x):
        hidden = net.norm(x)
        hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (x + net.layers[2](F.silu(net.layers[0](hidden)) * net.layers[1](hidden))).square()

    model, twin = twins(Net(block, norm=nn.LayerNorm(16)))

    def work(each):
        x = random(3, 401, 16).requires_grad_()
        each(x).mean().backward()
        return x.grad

    for _ in range(2):
        both(model, twin, work, tolerance=1e-5)
    assert is_tiled(model)


@pytest.mark.parametrize("family", [models.llama, models.gpt2])
def test_outputs_lets_a_stock_model_tile(family):
    def loss_of(model, seed):
        ids = models.tokens(4, 80, seed)
        output = model(input_ids=ids, labels=ids)
        assert (output.logits is None) == (model is fitted)
        return output.loss

    model = family()[0]
    model.resize_token_embeddings(4096, mean_resizing=False)
    fitted, twin = twins(model, "min", outputs=["loss"])
    for seed in range(2):
        both(fitted, twin, step_of(loss_of, seed), seed)
    assert is_tiled(fitted)
    assert not tightfit.stats_of(fitted).eager_regions
    assert fitted.eval()(input_ids=models.tokens()).logits is not None


def test_a_bias_for_each_row_is_not_a_head(forced):
    bias = random(333, CLASSES)
    model, twin = twins(headed(lambda net, h: flat_loss(F.linear(h.view(-1, 16), net.head.weight, bias))))
    both(model, twin, train)
