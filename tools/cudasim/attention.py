"""References for the fused attention kernels.

Backward must drop the weights that forward dropped. So forward draws a seed, and returns it in the place
of the Philox state that the real kernels pass between them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cudasim.references import aten, define


@dataclass(frozen=True)
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    causal: bool
    scale: float | None
    seed: Tensor

    @property
    def _factor(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _for_each_head(self, shared: Tensor) -> Tensor:
        return shared.repeat_interleave(self.query.shape[1] // shared.shape[1], 1)

    def _summed_over_group(self, gradient: Tensor) -> Tensor:
        return gradient.unflatten(1, (self.key.shape[1], -1)).sum(2)

    def _weights(self) -> tuple[Tensor, Tensor | float]:
        """Before dropout, and what dropout multiplies them by."""
        scores = self.query @ self._for_each_head(self.key).mT * self._factor
        if self.bias is not None:
            scores += self.bias
        if self.causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        weights = scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True).isneginf(), 0)
        if not self.dropout:
            return weights, 1.0
        generator = torch.Generator().manual_seed(int(self.seed.view(-1).view(torch.int64)[0]))
        return weights, (torch.rand(weights.shape, generator=generator) > self.dropout) / (1 - self.dropout)

    def forward(self) -> Tensor:
        weights, kept = self._weights()
        return weights * kept @ self._for_each_head(self.value)

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the query, the key, the value and the bias."""
        weights, kept = self._weights()
        of_weights = gradient @ self._for_each_head(self.value).mT * kept
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        of_query = of_scores @ self._for_each_head(self.key) * self._factor
        of_key = self._summed_over_group(of_scores.mT @ self.query * self._factor)
        of_value = self._summed_over_group((weights * kept).mT @ gradient)
        return of_query, of_key, of_value, of_scores


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wants_log_sum: bool,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    seed, unused = torch.randint(1 << 31, ()), torch.zeros(())
    return _Attention(query, key, value, bias, dropout, causal, scale, seed).forward(), unused, seed, unused


def _efficient_backward(gradient: Tensor, *saved: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    query, key, value, bias, _out, _log_sum, seed, _offset, dropout, _wanted, *causal = saved
    return _Attention(query, key, value, bias, dropout, any(causal), scale, seed).backward(gradient)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    wants_debug_mask: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    seed, unused = torch.randint(1 << 31, ()), torch.zeros(())
    out = _Attention(query, key, value, None, dropout, causal, scale, seed).forward()
    return out, unused, unused, unused, 0, 0, seed, unused, unused


def _flash_backward(gradient: Tensor, *saved: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    query, key, value, *_, dropout, causal, seed, _offset = saved
    return _Attention(query, key, value, None, dropout, causal, scale, seed).backward(gradient)[:3]


def define_all() -> None:
    define(aten._scaled_dot_product_efficient_attention.default, _efficient)
    define(aten._scaled_dot_product_efficient_attention_backward.default, _efficient_backward)
    define(aten._scaled_dot_product_flash_attention.default, _flash)
    define(aten._scaled_dot_product_flash_attention_backward.default, _flash_backward)
