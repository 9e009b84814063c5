"""What the checkpoint tests share. None of it calls tightfit."""

import json
import struct
from pathlib import Path

import numpy as np
import torch
from torch import nn
from xxhash import xxh3_64_hexdigest

MANIFEST = "tightfit-manifest.json"


def random_tensor(shape, dtype, seed=0):
    """Any bit pattern, NaN payloads included."""
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype)
    top = 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(top, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return data.view(dtype).view(shape)


def bits(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not tensor.numel():
        return b""
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize]
    return tensor.view(words).numpy().tobytes()


def assert_same(got, expected, where="state"):
    """Equal in type, order and every bit."""
    if isinstance(expected, torch.Tensor):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), where
        assert bits(got) == bits(expected), where
        return
    assert type(got) is type(expected), where
    if isinstance(expected, dict):
        assert_same(list(got), list(expected), f"the keys of {where}")
        for name in expected:
            assert_same(got[name], expected[name], f"{where}/{name!r}")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), where
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{where}/{index}")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, float):
        assert struct.pack("d", got) == struct.pack("d", expected), where
    else:
        assert got == expected, where


def manifest_of(folder):
    return json.loads((Path(folder) / MANIFEST).read_bytes())


def data_files(folder):
    return sorted(Path(folder).glob("*.safetensors"))


def tensor_bytes(path):
    with open(path, "rb") as file:
        return path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


def strays(folder):
    """The names in a checkpoint's folder that its manifest does not account for."""
    named = {MANIFEST, *(file["name"] for file in manifest_of(folder)["files"])}
    return {path.name for path in Path(folder).iterdir()} - named


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def flip(path, byte, bit=0):
    with open(path, "r+b") as file:
        file.seek(byte, 0 if byte >= 0 else 2)
        (value,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([value ^ 1 << bit]))


def forge(folder, change):
    """Edit a manifest and give it a checksum that fits, so that only its meaning is wrong."""
    body = manifest_of(folder)
    change(body)
    first = {name: body.pop(name) for name in ("format", "version", "checksum")}
    rest = json.dumps(body)[1:].encode() + b"\n"
    first["checksum"] = xxh3_64_hexdigest(rest)
    (Path(folder) / MANIFEST).write_bytes(
        json.dumps(first, separators=(",", ":"))[:-1].encode() + b",\n" + rest
    )


class Tied(nn.Module):
    """A tiny language model with a tied head, and sizes that no number of ranks divides."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(13, 7)
        self.layers = nn.ModuleList([nn.Linear(7, 11), nn.Linear(11, 1), nn.Linear(1, 7)])
        self.head = nn.Linear(7, 13, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        hidden = start = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        logits = self.head(start + hidden) * self.gain
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(model, optimizer, steps, scheduler=None, rank=0, ranks=1):
    """Each step's batch is the same six rows, however many ranks share them."""
    for step in steps:
        tokens = torch.randint(13, (6, 5), generator=torch.Generator().manual_seed(step))
        model(tokens.chunk(ranks)[rank].to(next(model.parameters()).device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
