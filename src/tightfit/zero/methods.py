"""The wrapped optimizer's own methods, such as a schedule-free optimizer's `eval` and `train`.

One that never names `state` can do on every rank what it would do in one process, and is left alone. One
that does is run on this rank's share, like `step`. If it then writes weights, they are gathered. If it only
reads, nothing is sent, so one rank may call it alone.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tightfit._torch import TorchDispatchMode, tree_leaves, written_by
from tightfit.zero import gradients
from tightfit.zero.family import Family
from tightfit.zero.loan import Lent, Loan
from tightfit.zero.partition import Part
from tightfit.zero.update import Updater


class Methods:
    """Runs the wrapped optimizer's methods other than `step` on this rank's share.

    `meet` returns once every rank has come to write weights, and raises if one has gone on without.
    """

    def __init__(self, updater: Updater, meet: Callable[[], None]) -> None:
        self._updater, self._meet = updater, meet
        family = updater.share.family
        for member in family.members.values():
            for name, function in _own_methods(type(member)):
                if name not in vars(member) and _names_state(function, family, set()):
                    # On the optimizer itself, which its user may still hold and call.
                    vars(member)[name] = _routed(weakref.ref(self), weakref.ref(member), function)

    def call(self, name: str, method: Callable[[], Any]) -> Any:
        updater, share = self._updater, self._updater.share
        if share.family.busy:
            return method()
        if updater.team.size > 1 and not share.begun:  # every rank still has all the state that there is
            with share.family.calling():
                return method()
        share.begin()
        loan, parts = Loan(share, _gradient_as_it_is, whole_share=True), list(share.proxies)
        tracker, result, failure = _WriteTracker(name, refuses_steps=updater.team.size > 1), None, None
        with torch.no_grad():
            try:
                with loan.lending(parts, loan.fetch(parts)) as lent, tracker.over(lent):
                    result = method()
                    tracker.written |= {each.part.param for each in lent if each.rebound}
            except Exception as error:
                failure = error
            finally:
                loan.finish()
            if tracker.written or loan.dropped or self._some_rank_cannot_tell():
                self._meet()
                share.version += 1
                torch.autograd.graph.increment_version(list(updater.conclude(loan, tracker.written, failure)))
        if failure is not None:
            raise failure
        return result

    def _some_rank_cannot_tell(self) -> bool:
        """Whether a rank owns nothing with state, and so would see no write where the others do."""
        updater = self._updater
        stateful = updater.stepped or {param for param in updater.share.parts if param.requires_grad}
        owners = {
            rank
            for bucket in updater.buckets(stateful)
            for rank, parts in enumerate(bucket.parts)
            if any(part.param in stateful for part in parts)
        }
        return 0 < len(owners) < updater.team.size


def _routed(methods: Callable[[], Methods | None], member: Callable[[], Any], function: Any) -> Any:
    @wraps(function)
    def route(*args: Any, **kwargs: Any) -> Any:
        optimizer, router = member(), methods()
        method = partial(function, optimizer, *args, **kwargs)
        name = f"{type(optimizer).__name__}.{function.__name__}"
        return method() if router is None else router.call(name, method)

    return route


def _gradient_as_it_is(part: Part) -> Tensor | None:
    """Settling would need all ranks, so a method gets a gradient's values only if this rank has them."""
    if (holding := gradients.holding_of(part.param)) is not None:
        return gradients.placeholder(part, holding) if holding.used or holding.shards else None
    return None if part.param.grad is None else gradients.read(part).view(part.shape)


class _WriteTracker(TorchDispatchMode):
    """Notes which weights a method writes. Version counters would miss writes through `.data`."""

    def __init__(self, name: str, refuses_steps: bool) -> None:
        super().__init__()
        self.written: set[Tensor] = set()
        self._name, self._refuses_steps = name, refuses_steps
        self._weights: dict[int, Tensor] = {}
        self._gradients: set[int] = set()
        self._read_gradients = False

    def over(self, lent: list[Lent]) -> "_WriteTracker":
        for each in lent:
            for address in _addresses(each.weights):
                self._weights[address] = each.part.param
            self._gradients.update(_addresses(each.gradient))
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        targets = _addresses(written_by(func, args, kwargs))
        self._read_gradients |= not self._gradients.isdisjoint(_addresses((args, kwargs)))
        written = {self._weights[address] for address in targets if address in self._weights}
        self.written |= written
        if written and self._read_gradients and self._refuses_steps:
            raise RuntimeError(
                f"shard: {self._name} changes weights by their gradients, which on a share of the parameters "
                "only step() can be trusted to do, so no weight was changed. Shard the optimizer inside it "
                "instead, with stage=1"
            )
        return func(*args, **kwargs)


def _addresses(tree: object) -> list[int]:
    return [
        leaf.untyped_storage().data_ptr()
        for leaf in tree_leaves(tree)
        if isinstance(leaf, Tensor)
        and leaf.layout == torch.strided
        and not isinstance(leaf, gradients.ShardedGradient)
    ]


def _own_methods(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """Yield the public methods that `cls` has beyond those of every optimizer."""
    for name in dir(cls):
        function = inspect.getattr_static(cls, name)
        if isinstance(function, FunctionType) and not name.startswith("_") and not hasattr(Optimizer, name):
            yield name, function


def _names_state(function: Any, family: Family, seen: set[CodeType]) -> bool:
    """Whether `function`, or a method or function that it names, names `state` or `step`.

    The code is the same on every rank, so all reach the same answer without talking.
    """
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or function.__code__ in seen:
        return False
    seen.add(function.__code__)
    names = set(_names_in(function.__code__))
    classes = [cls for member in family.members.values() for cls in type(member).__mro__]
    scopes = [function.__globals__, *map(vars, classes)]
    named = [scope[name] for scope in scopes for name in names if name in scope]
    callees = [getattr(each, "fget", each) for each in named if isinstance(each, FunctionType | property)]
    return bool(names & {"state", "step"}) or any(_names_state(each, family, seen) for each in callees)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
