"""Models for `tightfit plan cli.factories:NAME`."""

import torch
import transformers as hf
from torch import nn

WIDTH = 64
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
}


def stack(layers=3, width=WIDTH):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers)))


def huge():
    """256 GiB of weights."""
    return stack(4, 1 << 17)


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = stack(2), stack(2)

    def between(self, hidden):
        return hidden

    def forward(self, features):
        return self.second(self.between(self.first(features))).sin().sum()


def scored():
    print("building")
    return Scored(), lambda batch, length: {"features": torch.randn(batch, WIDTH)}


class Broken(Scored):
    @torch.compiler.disable
    def between(self, hidden):
        return hidden.sin().exp()


class Branching(Scored):
    def between(self, hidden):
        return hidden if hidden.sum() > 0 else -hidden


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))


def windowed():
    return hf.MistralForCausalLM(hf.MistralConfig(**{**LLAMA, "num_hidden_layers": 1}, sliding_window=100))


def failing():
    raise RuntimeError("no such weights\nand a second line")


def number():
    return 3


def mismatched():
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(8, 16))
