"""Runs in which everything that may differ between ranks and steps does, at random."""

import random
from contextlib import nullcontext

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from zero.twins import Twins, batch, mesh_of


class Maze(nn.Module):
    """Takes a path through its layers that depends on the seed, with repeats and reentrant checkpoints."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(5, width), nn.Linear(width, 5)) for width in (1, 3, 5, 8, 20, 33)
        )

    def forward(self, seed):
        draw = random.Random(seed)
        hidden = batch(seed, 3, 5).requires_grad_()
        for layer in draw.choices(self.layers, k=draw.randint(1, 6)):
            hidden = checkpoint(layer, hidden, use_reentrant=True) if draw.random() < 0.2 else layer(hidden)
            hidden = hidden.tanh()
        return hidden.square().mean()


@pytest.mark.parametrize("seed", range(12))
@on_ranks(4)
def test_weights_equal_one_process(seed):
    draw = random.Random(seed)

    def freeze_some(*models):
        for layers in zip(*(model.layers for model in models), strict=True):
            trainable = draw.random() < 0.7
            for layer in layers:
                layer.requires_grad_(trainable)
        return models[0]

    twins = Twins(
        lambda: freeze_some(Maze()),
        group=mesh_of(draw.choice([(4,), (2, 2)])),
        stage=draw.choice([1, 2]),
        layout=draw.choice(["whole", "ordered", "slices"]),
        bucket_size=draw.choice([100, 400, 10_000]),
        overlap=draw.random() < 0.8,
    )
    for _ in range(6):
        for rank in twins.members:
            for _ in range(draw.choice([0, 1, 1, 2, 3])):
                path, syncing = draw.randrange(10**6), draw.random() < 0.7
                (twins.reference(path) / 4).backward()
                if rank == twins.rank:
                    with nullcontext() if syncing else twins.optimizer.no_sync():
                        twins.model(path).backward()
        if draw.random() < 0.3:
            norm = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.05)
            torch.testing.assert_close(twins.optimizer.clip_grad_norm_(0.05), norm)
        clearing = draw.choice([True, True, False, None])
        for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
            optimizer.step()
            if clearing is not None:
                model.zero_grad(set_to_none=clearing)
        twins.check(atol=1e-6)
        if draw.random() < 0.3:
            freeze_some(*twins.models)
