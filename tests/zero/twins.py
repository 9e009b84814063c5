"""A sharded run beside its oracle: plain PyTorch in one process, on the batches of all ranks."""

import copy
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tightfit

# SGD, unlike Adam, shows a gradient of the wrong scale.
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1)
ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)

stages = pytest.mark.parametrize("stage", [1, 2])
layouts = pytest.mark.parametrize("layout", ["whole", "slices"])


@cache
def mesh_of(shape):
    """Process groups are slow to make, and their threads stay."""
    return init_device_mesh("cpu", shape)


@cache
def alone():
    """Return a group of only this rank."""
    return dist.new_subgroups(1)[0]


def batch(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Net(nn.Module):
    """Maps a seed to a loss. The first weight is larger than the twins' buckets, and the others smaller."""

    def __init__(self, *dtypes):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(23, 7), nn.Linear(7, 7), nn.Linear(7, 7)])
        for layer, dtype in zip(self.layers, dtypes, strict=False):
            layer.to(dtype)

    def forward(self, seed):
        hidden = batch(seed, 6, 23)
        for layer in self.layers:
            hidden = layer(hidden.to(layer.weight)).tanh()
        return (hidden.float() - 1).square().mean()


class Twins:
    """`model` under the sharded `optimizer`, and `reference` under the `plain` one.

    `choose` gives the optimizers their parameters or groups. `members` are the ranks that train together.
    """

    def __init__(self, build=Net, make=SGD, choose=nn.Module.parameters, members=None, **options):
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.members = members or range(dist.get_world_size() if dist.is_initialized() else 1)
        torch.manual_seed(0)
        self.reference = build()
        self.model = copy.deepcopy(self.reference)
        self.plain, self.wrapped = make(choose(self.reference)), make(choose(self.model))
        self.optimizer = tightfit.shard(self.wrapped, self.model, **{"bucket_size": 300, **options})
        self.models, self.optimizers = (self.model, self.reference), (self.optimizer, self.plain)
        self._batches = 0

    def losses(self):
        """Return the next batch's loss on this rank, and the reference's on the batches of all ranks."""
        self._batches += 1
        first = 100 * self._batches
        return self.model(first + self.rank), sum(self.reference(first + r) for r in self.members) / len(
            self.members
        )

    def backward(self):
        for loss in self.losses():
            loss.backward()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps=3):
        for _ in range(steps):
            self.backward()
            self.step()
        return self

    def check(self, atol=1e-5):
        torch.testing.assert_close(self.model.state_dict(), self.reference.state_dict(), rtol=0, atol=atol)


class MasterWeights:
    """Mixed precision by hand: fp32 copies are stepped with the fp32 mean of each batch's gradient."""

    def __init__(self, model, make):
        self.model = copy.deepcopy(model)
        self.masters = [
            p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in model.parameters()
        ]
        self.optimizer = make(self.masters)

    def step(self, seeds, ranks, scale=1):
        params = list(self.model.parameters())
        gradients = [torch.autograd.grad(self.model(seed) * scale, params) for seed in seeds]
        for master, each in zip(self.masters, zip(*gradients, strict=True), strict=True):
            master.grad = sum(gradient.to(master.dtype) for gradient in each) / ranks / scale
        self.optimizer.step()
        for param, master in zip(params, self.masters, strict=True):
            param.detach().copy_(master)

    def check(self, model, optimizer, atol=1e-6):
        """Compare the weights and this rank's master weights. Return how many of those it has."""
        masters = dict(zip(model.parameters(), self.masters, strict=True))
        records = [record for record in optimizer._local_state() if record.name == "master_weight"]
        for param, _, _, start, value in records:
            expected = masters[param].flatten()[start : start + value.numel()]
            torch.testing.assert_close(value.flatten().to(expected.device), expected, rtol=0, atol=atol)
        torch.testing.assert_close(model.state_dict(), self.model.state_dict(), rtol=0, atol=atol)
        return sum(record.value.numel() for record in records)
