"""A segment call as one node in eager autograd."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.capture.modes import default_dtype
from tightfit.capture.ops import Spec, same_layout
from tightfit.runtime.cells import Call
from tightfit.runtime.turns import turn_of
from tightfit.variants.library import Menu

if TYPE_CHECKING:
    from tightfit.runtime.scope import Scope

Gradients = Sequence[Tensor | None]
FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)
MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "an input or output of {name} changed after its forward"
)


def attach(call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs as the rest of the step sees them: other tensors than ours, with the call as
    their history.
    """
    traits = call.run.bound.menus[call.index].traits
    attached = [output.detach() for output in outputs]
    if traits.differentiable_inputs:
        # Autograd remembers each input's history, but no data. `create_graph` later supplies that.
        supply: list[Tensor] = []
        _torch.push_saving_hooks(lambda _: supply, _take_first)
        try:
            sources = [inputs[position] for position in traits.differentiable_inputs]
            with contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
                results = _Node.apply((call, attached, supply), *sources)
        finally:
            _torch.pop_saving_hooks()
        for position, result in zip(traits.differentiable_outputs, results, strict=True):
            attached[position] = result
    return attached


def _take_first(supply: list[Tensor]) -> Tensor:
    return supply.pop(0)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, work: tuple[Call, list[Tensor], list[Tensor]], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, outputs, ctx.supply = work
        ctx.menu = ctx.call.run.bound.menus[ctx.call.index]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(source for source in sources if source.grad_fn is not None))
        return tuple(outputs[position] for position in ctx.menu.traits.differentiable_outputs)

    @staticmethod
    @_torch.uncaptured
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call | None = ctx.call
        menu: Menu = ctx.menu
        present = [own for own, t in zip(menu.traits.eager_reads, given, strict=True) if t is not None]
        if not present:
            return (None,) * (1 + len(menu.traits.differentiable_inputs))
        reads = present[0].union(*present[1:])
        if call is None:
            if reads or torch.is_grad_enabled():
                raise RuntimeError(FREED)
            # Eager saved nothing here, so it allows any number of passes.
            return (None, *_run(menu, menu.variants[-1], [None] * len(menu.segment.inputs), [], given))
        run = call.run
        if reads & call.spent:
            raise RuntimeError(FREED)
        changed = [n for n, watch in enumerate(call.watches) if watch is not None and watch.changed]
        if not reads.isdisjoint(changed):
            raise RuntimeError(MODIFIED.format(name=run.bound.sites[call.index].name))
        scope, box, dtype = run.scope, [call], run.default_dtype
        del call, run
        with turn_of(scope.thread), default_dtype(dtype):
            try:
                return (
                    None,
                    *_within_memory(scope, box, partial(_backward, ctx, given, reads, bool(changed))),
                )
            except torch.OutOfMemoryError as error:
                raise scope.as_refusal(error)  # noqa: B904


def _within_memory(scope: "Scope", box: list[Call], backward: Callable[[list[Call]], Gradients]) -> Gradients:
    """`box` holds the call, and `backward` empties it. After a shortage it runs again, if it can."""
    scope.backward_reaches(box[0].run)
    spare = list(box) if box[0].run.can_repeat(box[0]) and not torch.is_grad_enabled() else []
    try:
        return backward(box)
    except torch.OutOfMemoryError:
        if not (spare and scope.may_go_on_with_less):
            raise
    scope.go_on_with_less()
    scope.backward_reaches(spare[0].run)
    return backward(spare)


def _backward(ctx: Any, given: Gradients, reads: frozenset[int], changed: bool, box: list[Call]) -> Gradients:
    call, menu = box.pop(), ctx.menu
    run = call.run
    run.reach(call)
    if torch.is_grad_enabled():
        return _differentiably(ctx, call, menu, given)
    assert call.variant is not None
    # What backward reads as eager's does may have changed as it may there, unless its data has moved.
    read = call.variant.inputs_read
    moved = (position for position in read if run.scope.has_moved(call.inputs[position]))
    run.check_unchanged(call, read if changed else call.variant.recomputes_from.union(moved))
    if not _torch.backward_keeps_graph():
        call.spent |= reads
        # An output whose own part of the segment is untouched may still get a backward of its own.
        if not any(own and not own & call.spent for own in menu.traits.eager_reads):
            ctx.call = None
    variant, (inputs, saved) = call.variant, run.hand_over(call)
    with _torch.named_in_traces(f"tightfit: backward {run.bound.sites[call.index].name}"):
        del call, run
        return _run(menu, variant, inputs, saved, given)


def _run(
    menu: Menu, variant: Any, inputs: list[Any], saved: list[Tensor], given: Sequence[Tensor | None]
) -> Any:
    with _torch.below_autograd(), _torch.without_autocast():
        tangents = [_laid_out(tangent, spec) for tangent, spec in zip(given, menu.tangents, strict=True)]
        return variant.backward(inputs, saved, tangents)


def _laid_out(tangent: Tensor | None, spec: Spec) -> Tensor | None:
    if tangent is None:
        return None
    tangent = (
        tangent.to_dense().resolve_conj().resolve_neg()
        if tangent.is_sparse or tangent.is_complex()
        else tangent
    )
    return (
        tangent if same_layout(spec.shape, spec.stride, tangent.stride()) else spec.empty({}).copy_(tangent)
    )


def _differentiably(
    ctx: Any, call: Call, menu: Menu, given: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """For `create_graph`: run the segment again in eager autograd, from inputs that have their
    history back.
    """
    traits, name = menu.traits, call.run.bound.sites[call.index].name
    if not traits.replayable or not traits.twice_differentiable:
        raise RuntimeError(
            f"fit: create_graph=True must run {name} again, but a custom operator or autograd.Function in it "
            "rules that out; call that code from a function under torch.compiler.disable"
        )
    call.run.check_unchanged(call, range(len(call.inputs)))
    inputs: list[Any] = [cell.tensor for cell in call.inputs]
    edges = dict(zip(traits.differentiable_inputs, ctx.next_functions, strict=True))
    computed = [position for position, (node, _) in edges.items() if not hasattr(node, "variable")]
    ctx.supply[:] = [inputs[position] for position in computed]
    histories = dict(zip(computed, ctx.saved_tensors, strict=True))
    for position, (node, _) in edges.items():
        # A view stops the gradient here, where an input's history leads to another input.
        source = node.variable if hasattr(node, "variable") else histories[position]
        inputs[position] = source.view_as(source)
    for position in traits.updated_inputs:
        inputs[position] = inputs[position].clone()
    with contextlib.nullcontext() if call.draws is None else call.draws.repeating():
        outputs = menu.segment.run(menu.sizes, inputs)
    pairs = [
        (outputs[p], t) for p, t in zip(traits.differentiable_outputs, given, strict=True) if t is not None
    ]
    with _torch.without_autocast():
        return torch.autograd.grad(
            [output for output, _ in pairs],
            [inputs[position] for position in edges],
            [tangent for _, tangent in pairs],
            create_graph=True,
            allow_unused=True,
        )
