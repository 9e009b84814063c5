"""What every generated program starts with. Its text is pasted in, so that a program runs by itself."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Log = list[tuple[str, Any]]


def frozen(value: Any) -> Any:
    """A copy that later steps cannot change."""
    if isinstance(value, Tensor):
        return value.detach().to_dense().clone()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random):
        return hash(value.getstate()[1])
    if isinstance(value, np.random.Generator):
        return hash(value.bit_generator.state["state"]["state"])
    if isinstance(value, dict):
        return [frozen(item) for item in value.values()]
    return [frozen(item) for item in value] if isinstance(value, (list, tuple)) else value


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def loss_of(outputs: Iterable[Tensor]) -> Tensor:
    """Each element has a weight of its own, so that a gradient in the wrong place shows."""
    outputs = [t.to(torch.promote_types(t.dtype, torch.float32)) for t in outputs]
    weights = (torch.arange(t.numel(), dtype=t.dtype).cos().view(t.shape) for t in outputs)
    return sum((t * w).sum() / t.numel() ** 0.5 for t, w in zip(outputs, weights, strict=True))


class Loop:
    """Calls a model, and logs all that a user could see of it."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], fields: list[str]) -> None:
        self.model, self.forward, self.fields = model, forward, fields
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
        self.log: Log = []
        self.inputs: list[Tensor] = []

    def note(self, name: str, value: Any) -> None:
        self.log.append((name, frozen(value)))

    def __call__(self, inputs: dict[str, Any]) -> list[Tensor]:
        self.inputs += [value for value in inputs.values() if isinstance(value, Tensor)]
        result = self.forward(**inputs)
        for field in self.fields:
            output = result[field]
            self.note(f"output {field}", output)
            self.note(f"output {field}.requires_grad", output.requires_grad)
            strides = [step for size, step in zip(output.shape, output.stride(), strict=True) if size > 1]
            self.note(f"output {field}.stride()", strides)
        return [result[field] for field in self.fields]

    def update(self) -> None:
        """The gradients are logged and then replaced, or their rounding would grow from step to step."""
        self.observe()
        for weight in self.model.parameters():
            if weight.grad is not None:
                weight.grad = torch.randn_like(weight)
        self.optimizer.step()

    def observe(self) -> None:
        inputs = [(f"input {position}", tensor) for position, tensor in enumerate(self.inputs)]
        for name, tensor in [*inputs, *self.model.named_parameters(), *self.model.named_buffers()]:
            self.note(name, tensor)
            if tensor.is_leaf or tensor.retains_grad:
                self.note(f"{name}.grad", tensor.grad)
        for path, module in self.model.named_modules():
            for name, value in vars(module).items():
                if name.startswith("own_"):
                    self.note(f"{path}.{name}", value)
        self.note("torch's random state", torch.get_rng_state())
        self.note("Python's random state", hash(random.getstate()[1]))
        self.note(
            "NumPy's random state", hash((*np.random.get_state()[1].tolist(), np.random.get_state()[2]))
        )
        self.note("modes", [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")])
        self.inputs = []
