"""Attention masks are classified anew each step, from their values."""

import models
import pytest
import torch
from torch.nn import functional as F
from twins import both, twins

import tightfit
from tightfit.capture import masks
from tightfit.capture.masks import MaskKind, classify

LOWER = torch.ones(6, 6, dtype=torch.bool).tril()
PADDED = LOWER & (torch.arange(6) < 4)


def additive(mask, blocked=-torch.inf):
    return torch.zeros(mask.shape).masked_fill(~mask, blocked)


@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        (torch.ones(2, 1, 6, 6, dtype=torch.bool), MaskKind.OPEN),
        (LOWER.expand(2, 4, 6, 6), MaskKind.CAUSAL),
        (additive(LOWER), MaskKind.CAUSAL),
        (additive(LOWER, -5.0), MaskKind.OTHER),
        (torch.stack([LOWER, PADDED]), MaskKind.OTHER),
        (LOWER[:4], MaskKind.OTHER),
    ],
)
def test_classify(mask, kind):
    assert classify([mask, LOWER]) == (kind, MaskKind.CAUSAL)


def test_one_graph_follows_the_values_of_its_mask():
    def forward(net, x, mask):
        query, key, value = (layer(x) for layer in net.layers)
        return F.scaled_dot_product_attention(query, key, value, mask.bool()).square().sum()

    model, twin = twins(models.Net(forward, depth=3), "min")
    x = models.random(2, 2, 6, 16)
    for mask in (LOWER, PADDED, torch.ones_like(LOWER), LOWER):
        both(model, twin, lambda each, mask=mask: each(x, mask.long()).backward())
    assert tightfit.stats_of(model).captures == 1


def test_a_mask_that_follows_from_sizes_is_classified_once_for_each(monkeypatch):
    def forward(net, x):
        places = torch.arange(x.shape[2])
        window = (places[:, None] >= places) & (places[:, None] < places + 5)
        return F.scaled_dot_product_attention(*(layer(x) for layer in net.layers), window).square().sum()

    model, twin = twins(models.Net(forward, depth=3), "min")
    kinds = []
    monkeypatch.setattr(masks, "classify", lambda found: kinds.extend(classify(found)) or (kinds[-1],))
    for length in (3, 4, 8, 4, 8):
        both(model, twin, lambda each, length=length: each(models.random(2, 2, length, 16)).backward())
    assert kinds == [MaskKind.CAUSAL, MaskKind.CAUSAL, MaskKind.OTHER]


def test_a_traced_model_runs_attention_without_a_dense_mask():
    model, ids = tightfit.fit(models.llama(1)[0]), models.tokens()
    model(input_ids=ids, attention_mask=torch.ones_like(ids))
    with torch.profiler.profile(record_shapes=True) as profile:
        model(input_ids=ids, attention_mask=torch.ones_like(ids))
    (attention,) = (event for event in profile.events() if "flash_attention" in event.name)
    assert [shape for shape in attention.input_shapes if shape] == [[2, 4, 12, 8], *[[2, 2, 12, 8]] * 2]
