import pytest
import torch
from cli import factories
from torch.nn import functional as F

from tightfit import _torch
from tightfit.dry import recipes
from tightfit.dry.routing import CROWDED, EVEN, Routing, filling
from tightfit.dry.values import Assumption, ValueMode

TOKENS, EXPERTS, TOP = 64, 8, 2


@pytest.fixture
def fake():
    """The mode, while it follows values, and some scores that have none."""
    mode = ValueMode()
    with mode:
        scores = torch.empty(TOKENS, EXPERTS)
    with mode.following():
        yield mode, scores


@pytest.mark.parametrize(
    ("routing", "counts"),
    [(CROWDED, [58, 58, 2, 2, 2, 2, 2, 2]), (Routing(2), [30, 30, 30, 30, 2, 2, 2, 2]), (EVEN, [16] * 8)],
)
def test_every_expert_gets_tokens_and_none_is_lost(fake, routing, counts):
    mode, scores = fake
    mode.routing = routing
    chosen = scores.softmax(-1).topk(TOP).indices
    assert F.one_hot(chosen, EXPERTS).sum((0, 1)).tolist() == counts
    assert [len(scores[(chosen == expert).any(-1)]) for expert in range(EXPERTS)] == counts
    assert mode.assumed == {Assumption.ROUTING} and mode.selected_rows == TOKENS * TOP


@pytest.mark.parametrize(
    "best",
    [
        lambda scores: scores.argmax(-1),
        lambda scores: scores.max(dim=1).indices,
        lambda scores: scores.T.argmax(0, keepdim=True),
        lambda scores: scores.argsort(descending=True)[:, 0],
        lambda scores: scores.multinomial(1),
    ],
)
def test_each_way_to_choose_gets_the_same_routing(fake, best):
    assert best(fake[1]).flatten().bincount().tolist() == [57] + [1] * 7


@pytest.mark.parametrize("style", ["where", "mask", "sorted", "scattered"])
def test_what_follows_from_a_choice_is_as_on_real_tensors(style):
    def rows(gates, chosen):
        return [(number, rows.tolist()) for number, rows in model.shares(gates, chosen)]

    model, mode = factories.Routed(style), ValueMode()
    real = rows(torch.ones(16, TOP), CROWDED.choices((16, 4), 1, TOP))
    with mode.following():
        assert rows(*torch.randn(16, 4).topk(TOP)) == real


def test_a_write_through_a_view_changes_its_base_and_no_earlier_copy(fake):
    counts = torch.zeros(2, 3, dtype=torch.long)
    before = counts + 1
    for _ in range(1200):  # more than Python would recurse
        counts[1].add_(1)
    assert counts.tolist() == [[0] * 3, [1200] * 3] and before.sum().item() == 6
    assert f"expert_{counts[1, 0]}" == "expert_1200"
    counts[0, :1].copy_(fake[1][0, :1])
    with pytest.raises(_torch.NEEDS_VALUES):
        counts.sum().item()


def test_a_mask_of_unknown_values_and_its_opposite_both_select_everything(fake):
    mode, scores = fake
    mask = scores[:, 0] > 0
    assert len(scores[mask]) == len(scores[~mask]) == mask.sum().item() == TOKENS
    assert len(scores.masked_select(mask[:, None])) == TOKENS * EXPERTS
    assert mode.assumed == {Assumption.SELECTION}
    for branch in (mask.all(), scores.sum() > 0, torch.randn(()) > 0):
        with pytest.raises(_torch.NEEDS_VALUES):
            bool(branch)


def test_no_layer_is_dropped_and_no_value_is_nan(fake):
    mode, scores = fake
    assert not torch.rand([]) < 0.9 and not scores.isnan().any()
    assert mode.assumed == {Assumption.DRAW, Assumption.FINITE}


def test_values_are_computed_only_when_needed_and_if_there_is_room(fake):
    huge = torch.ones(1 << 25, 1 << 25).tril()
    with pytest.raises(recipes.TooLarge, match="of real memory"):
        huge.sum().item()


def test_experts_with_a_capacity_are_filled():
    assert filling(100, 100) is None and filling(30, 100) == Routing(4)
