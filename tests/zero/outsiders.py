"""Optimizers that do more than torch's, each in the manner of a published one."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import optim
from zero.twins import ADAMW, SGD


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


class Around(optim.Optimizer):
    """Shares its groups with an inner optimizer, which has all the state."""

    def __init__(self, params, inner=ADAMW):
        super().__init__(params, {})
        self.inner = inner(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        self.inner.step()


class Lookahead(optim.Optimizer):
    """Skips torch's constructor, has state from the start, and moves weights that have no gradient."""

    def __init__(self, params):
        self.base = SGD(params)
        self.defaults = self.base.defaults
        self.state = defaultdict(dict, {p: {"slow": p.detach().clone()} for p in params_of(self)})

    @property
    def param_groups(self):
        return self.base.param_groups

    def zero_grad(self, set_to_none=True):
        self.base.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure=None):
        self.base.step()
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in group["params"] if group["count"] % 2 == 0 else ():
                param.data.copy_(self.state[param]["slow"].lerp_(param, 0.5))

    def swap(self):
        for param in params_of(self):
            param.data, self.state[param]["slow"] = self.state[param]["slow"], param.data


class Pair(optim.Optimizer):
    """Hands matrices to one inner optimizer and the rest to another, each with groups of its own."""

    def __init__(self, params):
        super().__init__(params, {})
        matrices, vectors = ([p for p in params_of(self) if (p.ndim > 1) == wide] for wide in (True, False))
        self.both = [ADAMW(matrices), SGD(vectors)]

    def step(self, closure=None):
        for each in self.both:
            each.step()
            each.param_groups[0]["lr"] *= 0.9


class Rebinding(optim.Optimizer):
    """Assigns to `.data`, counts outside any parameter's state, and clears the gradients itself."""

    def __init__(self, params):
        super().__init__(params, {})
        self.calls = 0

    def step(self, closure=None):
        self.calls += 1
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        for param in (param for param in params_of(self) if param.grad is not None):
            previous = self.state[param].get("previous", param.data)
            self.state[param]["previous"] = param.data
            param.data = (param.data + previous) / 2 - param.grad / (self.calls + self.state["k"])
        self.zero_grad()

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}


class ScheduleFree(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"training": False})

    @torch.no_grad()
    def step(self, closure=None):
        assert self.param_groups[0]["training"]
        for param in params_of(self):
            fast = self.state[param].setdefault("fast", param.detach().clone())
            param.lerp_(fast.sub_(param.grad, alpha=0.3), 0.25)

    def train(self):
        self._switch(True, 0.5)

    def eval(self):
        self._switch(False, -1.0)

    def _switch(self, training, weight):
        for group in self.param_groups:
            for param in group["params"] if group["training"] != training else ():
                if "fast" in self.state[param]:
                    param.data.lerp_(self.state[param]["fast"], weight)
            group["training"] = training

    def count_states(self):
        return sum(bool(self.state[param]) for param in params_of(self))

    def count_params(self):
        return len(params_of(self))


class SAM(Around):
    """Steps by the gradient at a point uphill. The way there is normalised over all parameters, or each."""

    def __init__(self, params, inner=SGD, each=False):
        super().__init__(params, inner)
        self.each = each

    @torch.no_grad()
    def first_step(self):
        norm = torch.stack([param.grad.norm() for param in params_of(self)]).norm()
        for param in params_of(self):
            self.state[param]["before"] = param.data.clone()
            param.add_(0.3 * param.grad / (param.grad.norm() if self.each else norm))
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for param in params_of(self):
            param.data = self.state[param].pop("before")
        self.inner.step()

    def step(self, closure):
        self.first_step()
        with torch.enable_grad():
            closure()
        self.second_step()


class ByLoss(optim.SGD):
    """Takes its step size from the closure's loss."""

    def step(self, closure):
        with torch.enable_grad():
            self.param_groups[0]["lr"] = 0.1 * closure().item()
        super().step()


class Coupled(optim.Optimizer):
    """Plain descent, at a rate that `rate` computes from all the gradients."""

    def __init__(self, params, rate):
        super().__init__(params, {})
        self.rate = rate

    @torch.no_grad()
    def step(self, closure=None):
        rate = self.rate([param.grad for param in params_of(self)])
        for param in params_of(self):
            param.sub_(rate * param.grad)


def squares(gradients):
    return sum(gradient.square().sum() for gradient in gradients)


def squares_on_all_ranks(gradients):
    dist.all_reduce(total := squares(gradients))
    return total


class Positional(optim.SGD):
    """Keeps a rate for each parameter in a list."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.rates = [0.5**index for index, _ in enumerate(params_of(self))]

    def step(self, closure=None):
        for param, rate in zip(params_of(self), self.rates, strict=False):
            param.grad *= rate
        super().step()
