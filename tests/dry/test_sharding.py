import pytest
import torch
from cli import factories
from ranks import shared

import tightfit
from tightfit.dry.machine import Machine
from tightfit.dry.run import make_fake
from tightfit.dry.sharding import ImaginedShards


def parts(name):
    model = factories.stack(3).bfloat16()
    return getattr(torch.optim, name)(model.parameters()), model


def real_footprint(name):
    return tightfit.shard(*parts(name))._footprint()


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_imagined_ranks_hold_what_the_fullest_real_one_does(name):
    real = max(shared(2).run(real_footprint, name), key=lambda footprint: footprint.settled_bytes)
    optimizer, model = parts(name)
    make_fake(model, torch.device("cpu"))
    imagined = ImaginedShards(type(optimizer)(model.parameters()), model, 2, Machine.named("cpu"))
    assert imagined._footprint() == real
