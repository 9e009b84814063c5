"""Fake tensors that can answer `nonzero`, `item` and the like, as a loop over experts needs.

Scores depend on weights, so they stay unknown. A choice by scores, such as `topk`, is assumed. All that
follows from it is really computed, so counts, indices and sizes agree with each other as in a real step.
"""

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.device.backends import HOST
from tightfit.dry.recipes import Recipe, Unknown, Value
from tightfit.dry.routing import CROWDED

aten = torch.ops.aten
_BEST = (aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.multinomial.default)
_CHOOSERS = (*_BEST, aten.topk.default, aten.sort.default, aten.sort.stable)
_COUNTERS = (aten.any, aten.sum, aten.count_nonzero)
_SHAPED_LIKE = (aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like)
_SHAPED_ANEW = (aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty)
_FAULTS = (aten.isnan.default, aten.isinf.default)


class Assumption(enum.Enum):
    """What a forward's sizes or branches have come to depend on."""

    ROUTING = enum.auto()  # see `Routing`
    SELECTION = enum.auto()  # a mask that is made from unknown values selects everything
    DRAW = enum.auto()  # a single random number is nearly 1
    FINITE = enum.auto()  # no value is NaN or infinite
    INPUTS = enum.auto()  # they have the values of the example batch


class ValueMode(_torch.FakeTensorMode):
    """While `following`, it notes a recipe for each storage whose contents need no weights."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.routing = CROWDED
        self.assumed: set[Assumption] = set()
        self.selected_rows = 0  # by all operators whose sizes depend on values
        self._recipes: weakref.WeakKeyDictionary[torch.UntypedStorage, Recipe] = weakref.WeakKeyDictionary()
        self._is_following = False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """For one forward."""
        self.assumed, self.selected_rows = set(), 0
        try:
            with self._noting(True), _torch.formatting_fake_numbers(), self:
                yield
        finally:
            self._recipes.clear()

    @contextlib.contextmanager
    def _noting(self, is_following: bool) -> Iterator[None]:
        before, self._is_following = self._is_following, is_following
        try:
            yield
        finally:
            self._is_following = before

    def give(self, tensor: Tensor, compute: Callable[[], Any], why: Assumption | None = None) -> None:
        """`compute` returns the values of this new fake tensor."""
        layout = Value.of(tensor, None)

        def make(_: list[Tensor]) -> Tensor:
            self.assumed.update([why] if why else [])
            return layout.stored(compute)

        self._note(tensor, Recipe((), make))

    def stand_for(
        self, outputs: Sequence[Tensor], run: Callable[[list[Tensor]], Sequence[Tensor]], inputs: list[Tensor]
    ) -> None:
        """`outputs` were made empty, in place of `run(inputs)`. That runs if their values are needed."""
        given = [(self._value(tensor), tensor.device) for tensor in inputs]

        @functools.cache
        def results() -> list[Value]:
            with self, self._noting(True):
                made = run([self._revived(*each) for each in given])
            return list(map(self._value, made))

        def recipe(position: int, layout: Value) -> Recipe:
            return Recipe([results()[position]], lambda values: layout.stored(lambda: values[0]))

        def later(position: int, layout: Value) -> Recipe:
            return Recipe((), lambda _: recipe(position, layout))

        for position, output in enumerate(outputs):
            self._note(output, later(position, Value.of(output, None)))

    def computed(self, tensor: Tensor) -> Tensor:
        """Its values, on the host.

        Raises:
            Unknown: If they depend on weights or features.
        """
        with _really():
            return self._value(tensor).computed()

    def forget(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._note(tensor, None)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_following or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        with self._noting(False):  # the operators that this one is made of
            try:
                result = super().dispatch(func, types, args, kwargs)
            except _torch.NEEDS_VALUES as needs_values:
                try:
                    return self._from_values(func, args, kwargs)
                except Unknown:
                    raise needs_values from None
            if result is not NotImplemented:
                self._note_results(func, args, kwargs, _torch.tensor_leaves(result))
            return result

    # Noting recipes

    def _note(self, tensor: Tensor, recipe: Recipe | None) -> None:
        if not (isinstance(tensor, _torch.FakeTensor) and _torch.has_plain_storage(tensor)):
            return
        if recipe is None:
            self._recipes.pop(tensor.untyped_storage(), None)
        else:
            self._recipes[tensor.untyped_storage()] = recipe

    def _value(self, tensor: Tensor) -> Value:
        if not _torch.has_plain_storage(tensor):
            return Value(None, tuple(tensor.shape), (0,) * tensor.ndim, 0, tensor.dtype, tensor.itemsize)
        if isinstance(tensor, _torch.FakeTensor) or tensor.is_meta:
            return Value.of(tensor, self._recipes.get(tensor.untyped_storage()))
        layout = Value.of(tensor, None)  # a real one, as `torch.tensor` makes
        return replace(layout, recipe=Recipe((), lambda _: layout.stored(lambda: tensor)))

    def _revived(self, value: Value, device: torch.device) -> Tensor:
        tensor = value.shown_in(torch.empty(value.storage_bytes, dtype=torch.uint8, device=device))
        self._note(tensor, value.recipe)
        return tensor

    def _note_results(self, func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        read, written = _torch.tensor_leaves((args, kwargs)), _torch.written_by(func, args, kwargs)
        if not all(map(_torch.has_plain_storage, (*read, *results))):
            return self.forget(written)
        old = set(map(_torch.storage_id, read))
        fresh = [(index, t) for index, t in enumerate(results) if _torch.storage_id(t) not in old]
        if not (fresh or written):
            return None
        if func in _CHOOSERS and args[0].is_floating_point():
            return self._choose(func, args, kwargs, results)
        if func in _FAULTS:
            return self.give(results[0], lambda: False, Assumption.FINITE)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.forget(written)
            if func.overloadpacket is aten.rand and results[0].numel() == 1:
                nearly_one = 1 - torch.finfo(results[0].dtype).eps
                self.give(results[0], lambda: nearly_one, Assumption.DRAW)
            return None
        given = _torch.tree_map_only(Tensor, self._value, (args, kwargs))
        if func.overloadpacket in (*_SHAPED_LIKE, *_SHAPED_ANEW):
            given = (_blank(given[0][0]), *given[0][1:]), given[1]
        elif func.overloadpacket in _COUNTERS and args[0].dtype == torch.bool:
            given = (self._selecting(given[0][0]), *given[0][1:]), given[1]
        call = _Call(func, given)
        is_known = func.namespace == "aten" and all(need.may_be_known for need in call.needs)
        for index, tensor in fresh:
            self._note(tensor, call.result(index, Value.of(tensor, None)) if is_known else None)
        for tensor in written:
            position = next(position for position, each in enumerate(read) if each is tensor)
            self._note(tensor, call.change(position) if is_known and len(written) == 1 else None)
        return None

    def _choose(self, func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        """The best scores are taken to be positive, so that what is scattered from them counts as chosen."""
        names = (argument.name for argument in _torch.schema(func).arguments)
        dim = {**dict(zip(names, args, strict=False)), **kwargs}.get("dim", -1)
        is_flat = dim is None or (func in _BEST[:2] and len(args) < 2 and "dim" not in kwargs)
        shape, dim = ((args[0].numel(),), 0) if is_flat else (tuple(args[0].shape), dim)
        *scores, indices = results
        count = indices.numel() * (shape[dim] if shape else 1) // max(1, args[0].numel())
        routing, wanted = self.routing, indices.shape
        self.give(indices, lambda: routing.choices(shape, dim, count).reshape(wanted), Assumption.ROUTING)
        if func is aten.topk.default:
            self.give(scores[0], lambda: 1 / count, Assumption.ROUTING)

    def _selecting(self, mask: Value) -> Value:
        """The mask itself if it turns out to be known, or else one that selects everything."""

        def make(_: list[Tensor]) -> Tensor:
            try:
                return mask.data()
            except Unknown:
                self.assumed.add(Assumption.SELECTION)
                return torch.ones(mask.storage_bytes // mask.dtype.itemsize, dtype=mask.dtype).view(
                    torch.uint8
                )

        return replace(mask, recipe=Recipe((), make))

    # Using them

    def _from_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.index.Tensor:
            return self._indexed(*args)
        if func is aten.masked_select.default:
            with self, self._noting(True):
                source, mask = torch.broadcast_tensors(*args)
            return self._indexed(source, [mask])
        given = _torch.tree_map_only(Tensor, self._value, (args, kwargs))
        if func is aten.nonzero.default:
            given = (self._selecting(given[0][0]),), {}
        with _really():
            call = _Call(func, given)
            real = call.on([need.computed() for need in call.needs])
        device = _torch.tensor_leaves((args, kwargs))[0].device
        if func is aten.nonzero.default:
            self.selected_rows += len(real)
        return _torch.tree_map_only(Tensor, lambda tensor: self._like(tensor, device), real)

    def _like(self, real: Tensor, device: torch.device) -> Tensor:
        with self:
            tensor = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device)
        self.give(tensor, lambda: real)
        return tensor

    def _indexed(self, source: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
        """Only the masks need values, so that rows of unknown activations can be selected."""
        positions: list[Tensor | None] = []
        with self, self._noting(True):
            for index in indices:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                positions += index.nonzero().unbind(1) if index is not None and is_mask else [index]
            return aten.index.Tensor(source, positions)


class _Call:
    """One call of an operator, with `Value`s in place of its tensors."""

    def __init__(self, func: Any, given: Any) -> None:
        self._func, self._given = func, given
        self.needs = [leaf for leaf in _torch.tree_leaves(given) if isinstance(leaf, Value)]

    def on(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        args, kwargs = _torch.tree_map_only(Value, lambda _: next(remaining), self._given)
        return self._func(*args, **(kwargs | {"device": HOST} if "device" in kwargs else kwargs))

    def result(self, index: int, layout: Value) -> Recipe:
        return Recipe(
            self.needs, lambda tensors: layout.stored(lambda: _torch.tensor_leaves(self.on(tensors))[index])
        )

    def change(self, position: int) -> Recipe:
        """For the storage of the argument that the call writes to."""
        target = self.needs[position]

        def make(tensors: list[Tensor]) -> Tensor:
            data = target.data().clone()
            tensors[position] = target.shown_in(data)
            self.on(tensors)
            return data

        return Recipe(self.needs, make)


def _blank(value: Value) -> Value:
    """For an operator that reads only the shape."""
    recipe = Recipe((), lambda _: torch.zeros(value.dtype.itemsize, dtype=torch.uint8))
    return Value(recipe, value.shape, (0,) * len(value.shape), 0, value.dtype, value.dtype.itemsize)


@contextlib.contextmanager
def _really() -> Iterator[None]:
    with _torch.without_dispatch_modes(), _torch.without_autocast(), torch.no_grad(), HOST:
        yield
