"""Every layout, stage and overlap, on 1, 2 and 3 ranks, against one process training on the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import shared
from torch import nn

import tightfit

OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.1),
    "AdamW": lambda params: torch.optim.AdamW(params, lr=0.01, weight_decay=0.1),
    "Adafactor": lambda params: torch.optim.Adafactor(params, lr=0.02, weight_decay=0.1),
    "Muon": lambda params: torch.optim.Muon(params, lr=0.02, weight_decay=0.1),
}


class Awkward(nn.Module):
    """Odd ranks run the layers backwards, one layer is used by one rank at times, and one by nobody."""

    def __init__(self, bias):
        super().__init__()
        self.stem = nn.Linear(23, 7, bias=bias)
        self.layers = nn.ModuleList(nn.Linear(7, 7, bias=bias) for _ in range(4))
        self.rare = nn.Linear(7, 7, bias=bias)
        self.unused = nn.Linear(7, 5, bias=bias)

    def forward(self, rank, step):
        inputs = torch.randn(6, 23, generator=torch.Generator().manual_seed(100 * step + rank))
        hidden = self.stem(inputs)
        for layer in reversed(self.layers) if rank % 2 else self.layers:
            hidden = hidden + layer(hidden).tanh()
        if step % 2 and rank == (step // 2) % dist.get_world_size():
            hidden = self.rare(hidden)
        return hidden.square().mean()


def train_beside_one_process(name, **options):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    reference = Awkward(bias=name != "Muon")
    start = copy.deepcopy(reference)
    torch.manual_seed(rank)  # only rank 0 starts from the reference's weights
    model = Awkward(bias=name != "Muon")
    plain = OPTIMIZERS[name](reference.parameters())
    optimizer = tightfit.shard(OPTIMIZERS[name](model.parameters()), model, bucket_size=300, **options)
    for step in range(5):
        (sum(reference(each, step) for each in range(ranks)) / ranks).backward()
        model(rank, step).backward()
        for each in (plain, optimizer):
            each.step()
            each.zero_grad()
    with_state = {record.param for record in optimizer._local_state()}
    assert with_state.isdisjoint(model.unused.parameters())
    return model.state_dict(), reference.state_dict(), start.state_dict()


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (name, layout)
        for name in OPTIMIZERS
        for layout in ("whole", "ordered", "slices" if name in ("SGD", "AdamW") else "auto")
    ],
)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_weights_equal_one_process(ranks, name, layout, stage, overlap):
    results = shared(ranks).run(train_beside_one_process, name, layout=layout, stage=stage, overlap=overlap)
    weights, expected, start = results[0]
    # Muon orthogonalises in bf16, where the last bit of a gradient can move an update by 2**-8 of its size.
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-3 if name == "Muon" else 1e-5)
    assert torch.equal(weights["unused.weight"], start["unused.weight"])
    assert (weights["rare.weight"] - start["rare.weight"]).abs().max() > 5e-3
    for other, _, _ in results[1:]:
        torch.testing.assert_close(other, weights, rtol=0, atol=0)
