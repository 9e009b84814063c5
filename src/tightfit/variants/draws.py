"""Dropout's draw as an operator that changes nothing.

On CPU, dropout fills a tensor with `bernoulli_`. ATen's pure form of that is always contiguous, which
puts the same draws on other elements than eager does.
"""

import torch
from torch import Tensor

_library = torch.library.Library("tightfit", "FRAGMENT")
_library.define("bernoulli_like(Tensor self, float p) -> Tensor", tags=torch.Tag.nondeterministic_seeded)


def _draw(like: Tensor, p: float) -> Tensor:
    return torch.empty_like(like).bernoulli_(p)


_library.impl("bernoulli_like", _draw, "CompositeExplicitAutograd")
torch.library.register_fake("tightfit::bernoulli_like", lambda like, p: torch.empty_like(like), lib=_library)
bernoulli_like = torch.ops.tightfit.bernoulli_like.default
