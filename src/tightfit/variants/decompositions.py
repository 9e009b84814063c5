"""The operators that Inductor is given, where ours take less memory than its own."""

from typing import Any

import torch
from torch import Tensor

from tightfit._torch import inductor

aten = torch.ops.aten
_MEAN = 1


def _nll_loss_backward(
    tangent: Tensor,
    scores: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Any:
    """torch scatters into zeros, which takes a second tensor as large as the logits."""
    if scores.dim() != 2:
        return NotImplemented
    counted = labels != ignore_index
    slope = -tangent / total_weight if reduction == _MEAN else -tangent
    if class_weight is not None:
        slope = slope * class_weight[torch.where(counted, labels, 0)]
    classes = torch.arange(scores.shape[1], device=scores.device)
    return torch.where(classes == labels.unsqueeze(1), torch.where(counted, slope, 0).unsqueeze(1), 0)


@torch.library.custom_op("tightfit::embedding_dense_backward", mutates_args=())
def _embedding_backward(tangent: Tensor, indices: Tensor, rows: int, padding: int, scaled: bool) -> Tensor:
    """Eager's kernel. Inductor's own sums a half-precision table in a single-precision copy of it."""
    return aten.embedding_dense_backward(tangent, indices, rows, padding, scaled)


@_embedding_backward.register_fake
def _(tangent: Tensor, indices: Tensor, rows: int, padding: int, scaled: bool) -> Tensor:
    return tangent.new_empty(rows, tangent.shape[-1])


def for_inductor() -> dict[Any, Any]:
    return {
        **inductor.decompositions(),
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.embedding_dense_backward.default: _embedding_backward,
    }
