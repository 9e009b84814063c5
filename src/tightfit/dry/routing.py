"""Which experts a dry run takes a router to choose, since it has no scores to choose by.

While no token is dropped, the experts together keep the same bytes however tokens are shared out. What
differs is the largest share, which passes through backward at once, and how many experts get a gradient. So
the worst case gives each expert a token, and all other tokens to as few experts as there can be. Where
experts have a capacity, that drops tokens, and the worst case is as few experts as can take them all.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Routing:
    """Each expert is the first choice of one token. The other tokens take turns among the busy experts."""

    busy: int | None = 1  # how many different sets of experts the tokens choose; None for all that there are

    def choices(self, shape: tuple[int, ...], dim: int, count: int) -> Tensor:
        """The positions along `dim` of the `count` best of some scores of this shape."""
        shape = shape or (1,)
        experts, others = shape[dim], [*shape]
        del others[dim]
        token = torch.arange(math.prod(others))
        apart = count if count < experts else 1  # a sort ranks them all, and its caller takes the first few
        is_even = self.busy is None or self.busy * apart >= experts
        first = token if is_even else torch.where(token < experts, token, token % (self.busy or 1) * apart)
        return ((first[:, None] + torch.arange(count)) % experts).view(*others, count).movedim(-1, dim)


CROWDED, EVEN = Routing(), Routing(None)


def filling(crowded_rows: int, even_rows: int) -> Routing | None:
    """From the rows that reach experts under those two: the routing that just drops none, if they differ."""
    return Routing(math.ceil(even_rows / crowded_rows)) if 0 < crowded_rows < even_rows else None
