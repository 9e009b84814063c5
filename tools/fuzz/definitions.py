"""Functions that statements call. A program holds the text of those that it names."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


class Cube(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        ctx.save_for_backward(t)
        return t**3 / 8

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0].square() * 3 / 8


class SavesOutput(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        result = t.tanh()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * (1 - ctx.saved_tensors[0].square())


class Noisy(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        ctx.noise = torch.rand_like(t)
        return t * ctx.noise

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.noise * torch.rand(gradient.shape[-1])


class Rounded(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        ctx.length = t.shape[1]
        return (t * 4).round() / 4

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / ctx.length**0.5


class Separate(Function):
    @staticmethod
    def forward(t: Tensor) -> Tensor:
        return t.sin()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0].cos()


class Reruns(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        ctx.save_for_backward(t)
        return t.erf()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        with torch.enable_grad():
            t = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(t.erf(), t, gradient)[0]


class Reversed(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return t.view_as(t)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * -ctx.factor, None


class Doubled(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        ctx.mark_dirty(t)
        return t.mul_(2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * 2


class Several(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        signs = t.sign()
        ctx.mark_non_differentiable(signs)
        return t + u, t - u, signs

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return first + second, first - second


class Blocks(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, u: Tensor) -> Tensor:
        return t + u

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class ReadsState(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, state: list[float]) -> Tensor:
        ctx.state = state
        return t.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.state[0], None


class CountsPasses(Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, passes: Tensor) -> Tensor:
        ctx.passes = passes
        return t * 0.5

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.passes.add_(1)
        return gradient * 0.5, None


@torch.compiler.disable
def uncaptured(t: Tensor) -> Tensor:
    return torch.nn.functional.dropout(t.tanh(), 0.2)


@torch.library.custom_op("fuzz::sine", mutates_args=())
def custom_operator(t: Tensor) -> Tensor:
    return t.sin()


custom_operator.register_fake(lambda t: t.sin())
custom_operator.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
