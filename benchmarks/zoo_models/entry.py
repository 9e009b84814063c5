"""What a row of the zoo is, and the proportions that all rows share.

A transformer has 6 layers of width 128 with heads of 64, an MLP 4 times as wide (3 if it is gated), and a
vocabulary of 8 times the width, as Llama 2 has. Two stacks, such as an encoder and a decoder, share the 6
layers. A batch is 6 sequences of 256 positions, or fewer where a step would take much over 0.4 s.
A convolutional network is narrowed to a few MiB of weights, and takes as many images as fit that time.
A setting that a builder does not name, such as dropout, is the library's default.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

LAYERS, WIDTH, HEAD, HEADS, VOCABULARY = 6, 128, 64, 2, 1024
BATCH, LENGTH = 6, 256


@dataclass(frozen=True)
class Job:
    """A model with one batch."""

    model: nn.Module
    inputs: dict[str, Any]
    loss: Callable[[], Tensor]
    enable_checkpointing: Callable[[], object] | None  # None if the model has none
    outputs: list[str] | None = None  # for `fit`


@dataclass(frozen=True)
class Entry:
    """How to build a job. Builders import their libraries themselves, since any may be missing."""

    name: str
    kind: str
    libraries: tuple[str, ...]
    build: Callable[[], Job]


CATALOGUE: dict[str, Entry] = {}


def entry(kind: str, *libraries: str) -> Callable[[Callable[[], Job]], Callable[[], Job]]:
    """Adds a builder to the catalogue, under its own name."""

    def add(build: Callable[[], Job]) -> Callable[[], Job]:
        CATALOGUE[build.__name__] = Entry(build.__name__, kind, libraries, build)
        return build

    return add


def token_ids(batch: int = BATCH, length: int = LENGTH) -> Tensor:
    """The lowest ids are left for special tokens."""
    return torch.randint(16, VOCABULARY, (batch, length))


def stack(layers: int = LAYERS, gated: bool = False) -> dict[str, Any]:
    """The shared proportions, under the names that most configurations in transformers use."""
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": layers, "num_attention_heads": HEADS}
    return sizes | {"intermediate_size": (3 if gated else 4) * WIDTH}


SPECIAL_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def decoder(layers: int = LAYERS) -> dict[str, Any]:
    """The same for Llama's descendants, with grouped queries."""
    return stack(layers, gated=True) | SPECIAL_TOKENS | {"num_key_value_heads": 1, "use_cache": False}


def with_own_loss(model: nn.Module, **inputs: Any) -> Job:
    """For a model from transformers."""
    enable = model.gradient_checkpointing_enable if model.supports_gradient_checkpointing else None
    return Job(model, inputs, lambda: model(**inputs).loss, enable, ["loss"])
