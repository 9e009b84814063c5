"""Runs one captured graph: its programs through the scope, and the rest in eager PyTorch."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, fx

from tightfit import _torch
from tightfit.capture import masks
from tightfit.capture.heads import with_heads_together
from tightfit.capture.marks import mark
from tightfit.capture.modes import changing_modes
from tightfit.capture.ops import Expr, Graph, Op, Scalar, call, found_in, substituted
from tightfit.capture.programs import Program, lay_out
from tightfit.capture.read import Unreadable, drop_checkpoints, read, source_line
from tightfit.runtime.bound import Bound, SiteUntraceable
from tightfit.runtime.options import Options
from tightfit.runtime.scope import Scope, overlap

if TYPE_CHECKING:
    from tightfit.runtime.fitted import Fitted


class _Layout:
    def __init__(self, graph: Graph, native: dict[Op, str], options: Options) -> None:
        self.graph, self.native = graph, native
        self.steps = lay_out(graph, native, options.budget.given, options.cuda_graphs)
        self.last_reads = _last_reads(self.steps, found_in(graph.outputs, Op))


def _last_reads(steps: Sequence[Program | Op], kept: Sequence[Op]) -> list[list[Op]]:
    last = {
        op: index
        for index, step in enumerate(steps)
        for op in (step.inputs if isinstance(step, Program) else (step, *step.reads))
    }
    found: list[list[Op]] = [[] for _ in steps]
    for op in last.keys() - set(kept):
        found[last[op]].append(op)
    return found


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
            self._probe = masks.probe_of(self._graph)
            self._probe_last_reads = _last_reads(self._probe.ops, self._probe.masks)

    def __call__(self, scope: Scope, args: Sequence[Any]) -> Any:
        graph = self._graph
        if graph is None:
            return self._module(*args)
        values: dict[Op, Any] = {**dict(zip(graph.inputs, args, strict=True)), **graph.constants}
        sizes = {symbol: args[position] for symbol, position in graph.symbols.items()}
        kinds = self._classify(scope.fitted, graph, values, sizes) if self._probe.masks else ()
        with _torch.without_dispatch_modes():
            layout, bounds = self._bind(scope.fitted, graph, kinds, sizes)
        if any(_writes_to_an_alias(bound, values) for bound in bounds.values() if bound.updated):
            scope.fitted.note_region(
                _first_line(self._module), "a graph changes an input that overlaps another"
            )
            return self._module(*args)
        for step, dead in zip(layout.steps, layout.last_reads, strict=True):
            if isinstance(step, Program):
                inputs = [values[op] for op in step.inputs]
                for op in dead:
                    del values[op]
                with _torch.without_dispatch_modes():
                    values.update((step.outputs[s], t) for s, t in _run(scope, bounds[step], inputs).items())
            else:
                _run_eagerly(graph, step, values, sizes, dead)
        if graph.last_mode != graph.first_mode:
            graph.last_mode.set()
        return _filled(layout.graph.outputs, values, sizes)

    def _classify(
        self, fitted: "Fitted", graph: Graph, given: dict[Op, Any], sizes: dict[Expr, int]
    ) -> tuple[masks.Kind, ...]:
        values = dict(given)
        for op, dead in zip(self._probe.ops, self._probe_last_reads, strict=True):
            _run_eagerly(graph, op, values, sizes, dead)
        return tuple(fitted.kind_of(values[op], masks.Recipe(op, given, sizes)) for op in self._probe.masks)

    def _bind(
        self, fitted: "Fitted", graph: Graph, kinds: tuple[masks.Kind, ...], sizes: dict[Expr, int]
    ) -> tuple[_Layout, dict[Program, Bound]]:
        if kinds not in self._layouts:
            self._layouts[kinds] = _Layout(
                with_heads_together(masks.specialised(graph, self._probe, kinds)), {}, fitted.options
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


def _run(scope: Scope, bound: Bound, inputs: list[Tensor]) -> dict[int, Tensor]:
    played = scope.fitted.recordings.run(scope, bound, inputs) if scope.fitted.options.cuda_graphs else None
    return scope.run(bound, inputs) if played is None else played


def _filled(structure: Any, values: dict[Op, Any], sizes: dict[Expr, int]) -> Any:
    def value(item: Any) -> Any:
        if isinstance(item, Scalar):
            return _torch.evaluate(item.expression, sizes)
        return values[item] if isinstance(item, Op) else item

    return substituted(structure, value)


def _run_eagerly(graph: Graph, op: Op, values: dict[Op, Any], sizes: dict[Expr, int], dead: list[Op]) -> None:
    with contextlib.ExitStack() as stack:
        if op.mode != graph.first_mode:
            stack.enter_context(changing_modes())
            op.mode.set()
        values[op] = call(op.target, *_filled((op.args, op.kwargs), values, sizes))
    for each in dead:
        del values[each]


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
