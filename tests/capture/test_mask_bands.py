import pytest
import torch

from tightfit.capture import masks


@pytest.mark.parametrize("additive", [False, True])
def test_one_wrong_entry_in_any_band_is_seen(monkeypatch, additive):
    monkeypatch.setattr(masks, "_WHOLE_ELEMENTS", 100)

    def kind(allowed):
        return masks.classify([torch.where(allowed, 0.0, -torch.inf) if additive else allowed])[0]

    everything = torch.ones(2, 1, 37, 37, dtype=torch.bool)
    assert (kind(everything), kind(everything.tril())) == (masks.MaskKind.OPEN, masks.MaskKind.CAUSAL)
    for row in range(37):
        for mask in (everything.clone(), everything.tril()):
            mask[1, 0, row, (row + 1) % 37] ^= True
            assert kind(mask) is masks.MaskKind.OTHER
