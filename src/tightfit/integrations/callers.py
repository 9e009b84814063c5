"""The ways in which TRL and PEFT call a Hugging Face model, beside its own forward."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn


def backbones_in(model: nn.Module) -> list[nn.Module]:
    """The whole models inside a transformers or PEFT model. A trainer with a head of its own calls these."""
    peft, transformers = sys.modules.get("peft"), sys.modules.get("transformers.modeling_utils")
    if transformers is None:
        return []
    wrappers = () if peft is None else (peft.PeftModel, peft.PeftMixedModel)
    if not isinstance(model, (transformers.PreTrainedModel, *wrappers)):
        return []
    inside = (module for module in model.modules() if module is not model)
    return [module for module in inside if isinstance(module, transformers.PreTrainedModel)]


def asks_for_trls_head(kwargs: Mapping[str, Any]) -> bool:
    """Its result has a few numbers for each token and no logits, and TRL's trainers read nearly all of it."""
    return kwargs.get("fused_lm_head") is True
