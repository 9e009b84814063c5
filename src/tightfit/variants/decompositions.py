"""The operators that Inductor is given, where ours fuse better than its own."""

from typing import Any

import torch
from torch import Tensor

from tightfit import _torch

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


def for_inductor() -> dict[Any, Any]:
    return {**_torch.inductor_decompositions(), torch.ops.aten.nll_loss_backward.default: _nll_loss_backward}
