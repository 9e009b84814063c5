"""What the integrations' tests share: a tiny job, and the surroundings that a launcher would give it."""

import os
from contextlib import contextmanager
from unittest import mock

import models
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.nn.utils.rnn import pad_sequence


def language_model(**changes):
    torch.manual_seed(0)
    return models.llama(1, **changes)[0]


def sentences(count=32):
    """Their lengths differ, and so do those of their batches. No model takes a `source`."""
    return [
        {"input_ids": models.tokens(1, 5 + seed * 7 % 17, seed)[0], "source": "made up"}
        for seed in range(count)
    ]


def padded(rows, evenly=False):
    """`evenly` gives all batches one length, which spares a fitted model its second, slower capture."""
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    if evenly:
        ids = torch.nn.functional.pad(ids, (0, 22 - ids.shape[1]))
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def weights_of(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def assert_same_weights(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@contextmanager
def launched():
    """Tells the libraries of the ranks that exist already, and afterwards undoes their global state."""
    joined, variables = dist.is_initialized(), {"OMP_NUM_THREADS": "1"}
    if joined:
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            if dist.is_initialized() and not joined:
                dist.destroy_process_group()
