"""Runs one captured graph: its programs through the scope, and the rest in eager PyTorch."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from tightfit import _torch
from tightfit._torch.symbols import evaluate
from tightfit.capture import masks, variables
from tightfit.capture.heads import with_heads_together
from tightfit.capture.marks import mark
from tightfit.capture.ops import Expr, Graph, Op, found_in, restrided
from tightfit.capture.programs import Program, lay_out
from tightfit.capture.read import Unreadable, drop_checkpoints, read, source_line
from tightfit.runtime.bound import Bound, SiteUntraceable
from tightfit.runtime.eager import filled, guard_custom_functions, last_reads, run_eagerly
from tightfit.runtime.options import Options
from tightfit.runtime.probing import Prober
from tightfit.runtime.scope import Scope, overlap

if TYPE_CHECKING:
    from tightfit.runtime.fitted import Fitted


class _Layout:
    def __init__(self, graph: Graph, native: dict[Op, str], options: Options) -> None:
        self.graph, self.native = graph, native
        self.steps = lay_out(graph, native, options.budget.given, options.cuda_graphs)
        self.written = {storage for op in graph.ops for storage in op.writes}
        self.eager = {step for step in self.steps if isinstance(step, Op)}
        self.last_reads = last_reads(self.steps, found_in(graph.outputs, Op))


class CapturedGraph:
    def __init__(self, fitted: "Fitted", module: fx.GraphModule, examples: Sequence[Any]) -> None:
        drop_checkpoints(module)
        self._module = module
        self._layouts: dict[tuple[masks.Kind, ...], _Layout] = {}
        self._graph: Graph | None = None
        try:
            self._graph = read(module, examples)
        except Unreadable as error:
            fitted.note_region(_first_line(module), f"a graph runs eagerly, because {error}")
        else:
            self._prober = Prober(self._graph)

    def __call__(self, scope: Scope, args: Sequence[Any]) -> Any:
        graph = self._graph
        if graph is None:
            return self._as_it_is(*args)
        values: dict[Op, Any] = {**dict(zip(graph.inputs, args, strict=True)), **graph.constants}
        sizes = {symbol: args[position] for symbol, position in graph.symbols.items()}
        with _torch.without_dispatch_modes():
            numbers = sizes | variables.read(graph, args)
            values.update(variables.tensors(graph, numbers))
        kinds = self._prober.kinds(scope, values, sizes)
        with _torch.without_dispatch_modes():
            layout, bounds = self._bind(scope.fitted, graph, kinds, sizes)
        if any(_writes_to_an_alias(bound, values) for bound in bounds.values() if bound.updated):
            scope.fitted.note_region(
                _first_line(self._module), "a graph changes an input that overlaps another"
            )
            return self._as_it_is(*args)
        for step, dead in zip(layout.steps, layout.last_reads, strict=True):
            if isinstance(step, Program):
                inputs = [_as_traced(op, values[op], sizes, layout) for op in step.inputs]
                for op in dead:
                    del values[op]
                with _torch.without_dispatch_modes():
                    values.update((step.outputs[s], t) for s, t in _run(scope, bounds[step], inputs).items())
            else:
                run_eagerly(graph, step, values, numbers, dead)
        if graph.last_mode != graph.first_mode:
            graph.last_mode.set()
        return filled(layout.graph.outputs, values, numbers)

    @cached_property
    def _as_it_is(self) -> fx.GraphModule:
        guard_custom_functions(self._module)
        return self._module

    def _bind(
        self, fitted: "Fitted", graph: Graph, kinds: tuple[masks.Kind, ...], sizes: dict[Expr, int]
    ) -> tuple[_Layout, dict[Program, Bound]]:
        if kinds not in self._layouts:
            self._layouts[kinds] = _Layout(
                with_heads_together(masks.specialised(graph, self._prober.probe, kinds)), {}, fitted.options
            )
            self._report(fitted, self._layouts[kinds])
        while True:
            layout = self._layouts[kinds]
            try:
                programs = (step for step in layout.steps if isinstance(step, Program))
                return layout, {program: fitted.scheduler.bound(program, sizes) for program in programs}
            except SiteUntraceable as error:
                reason = f"the segment {error.site.name} cannot be traced ({error.reason})"
                alike = [
                    s
                    for p in layout.steps
                    if isinstance(p, Program)
                    for s in p.sites
                    if s.segment == error.site.segment
                ]
                native = {**layout.native, **{op: reason for site in alike for op in site.ops}}
                self._layouts[kinds] = _Layout(layout.graph, native, fitted.options)
                self._report(fitted, self._layouts[kinds])

    def _report(self, fitted: "Fitted", layout: _Layout) -> None:
        told = set()
        for op in layout.steps:
            # A view takes no memory and is not worth a mention.
            if (
                isinstance(op, Op)
                and op.target is not mark
                and (op.writes or not any(op.storages <= r.storages for r in op.reads))
            ):
                reason = (
                    layout.native.get(op) or op.foreign or "autograd must see this in-place change itself"
                )
                if reason not in told:
                    told.add(reason)
                    fitted.note_region(op.where, reason)


def _as_traced(op: Op, tensor: Tensor, sizes: dict[Expr, int], layout: _Layout) -> Tensor:
    """An operator that ran eagerly may have chosen other strides than tracing did."""
    if op not in layout.eager or op.spec is None or op.storages & layout.written:
        return tensor
    with torch.enable_grad():
        return restrided(tensor, [evaluate(step, sizes) for step in op.spec.stride])


def _run(scope: Scope, bound: Bound, inputs: list[Tensor]) -> dict[int, Tensor]:
    played = scope.fitted.recordings.run(scope, bound, inputs) if scope.fitted.options.cuda_graphs else None
    return scope.run(bound, inputs) if played is None else played


def _writes_to_an_alias(bound: Bound, values: dict[Op, Any]) -> bool:
    """Segments were traced for inputs that do not overlap, and Dynamo does not check that."""
    sharing: dict[int, list[Tensor]] = {}
    inputs: list[Any] = [values.get(op) for op in bound.program.inputs]
    for tensor in filter(lambda value: value is not None, inputs):
        sharing.setdefault(_torch.storage_id(tensor), []).append(tensor)
    written = (inputs[slot] for slot in bound.updated if slot < bound.roots and inputs[slot] is not None)
    return any(
        sum(overlap(t, other) for other in sharing[_torch.storage_id(t)]) > 1
        for t in written
        if len(sharing[_torch.storage_id(t)]) > 1
    )


def _first_line(module: fx.GraphModule) -> str:
    return next((source_line(node) for node in module.graph.nodes if node.op.startswith("call")), "a graph")
