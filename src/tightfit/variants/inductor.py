"""The Inductor engine: a graph is compiled when a plan first wants it, for as many sizes as its
code holds for.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from tightfit import _torch
from tightfit._torch import inductor
from tightfit._torch.symbols import assumptions, symbolic_sizes
from tightfit.capture.modes import default_dtype
from tightfit.capture.ops import Expr, Spec, with_strides
from tightfit.variants.products import with_faster_products
from tightfit.variants.rehearsal import rehearse
from tightfit.variants.usage import Boxed, GraphMemory


@dataclass(frozen=True)
class _Build:
    """One compilation of a graph, and the sizes that it serves."""

    holds_for: Callable[[Sequence[int]], bool]
    compiled: Any


def _unloadable(error: BaseException | None) -> set[Path]:
    """The files in Inductor's cache that `error` or its causes failed to import."""
    names = []
    while error is not None:
        names.append(error.path if isinstance(error, ImportError) else None)
        names.append(error.filename if isinstance(error, SyntaxError) else None)
        error = error.__cause__ or error.__context__
    return {path for path in map(Path, filter(None, names)) if path.is_relative_to(inductor.cache_folder())}


class InductorGraph:
    """One graph, compiled by Inductor when it is first needed."""

    def __init__(self, module: fx.GraphModule, symbols: Sequence[Expr]) -> None:
        self._module, self._symbols = module, symbols
        self._arguments = module.graph.find_nodes(op="placeholder")
        self._used = [i for i, node in enumerate(self._arguments) if node.users or i < len(symbols)]
        self._default_dtype = torch.get_default_dtype()  # it may be compiled under another
        self._builds: list[_Build] = []
        self._latest: tuple[tuple[int, ...], Boxed] | None = None

    def _find(self, sizes: tuple[int, ...]) -> _Build | None:
        return next((build for build in self._builds if build.holds_for(sizes)), None)

    def is_ready(self, sizes: tuple[int, ...]) -> bool:
        return self._find(sizes) is not None

    def function(self, sizes: tuple[int, ...]) -> Boxed:
        if self._latest is None or self._latest[0] != sizes:
            compiled, used = (self._find(sizes) or self._build(sizes)).compiled, self._used

            def run(box: list[Any]) -> Sequence[Any]:
                arguments = [box[position] for position in used]
                box.clear()
                return compiled(arguments)

            self._latest = sizes, run
        return self._latest[1]

    def _examples(self, sizes: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._symbols, sizes, strict=True))
        tensors = (self._arguments[position].meta["val"] for position in self._used[len(sizes) :])
        return [*sizes, *(Spec.of(tensor).empty(values) for tensor in tensors)]

    def _build(self, hints: tuple[int, ...]) -> _Build:
        """Inductor mends a damaged graph in its cache, but not a damaged module that the graph loads."""
        removed: set[Path] = set()
        while True:
            try:
                return self._compile(hints)
            except Exception as error:
                damaged = _unloadable(error) - removed
                if not damaged:
                    raise
            for path in damaged:
                warnings.warn(f"fit: {path} is damaged, and is compiled again", stacklevel=1)
                path.unlink(missing_ok=True)
            removed |= damaged
            inductor.forget_loads()

    def _compile(self, hints: tuple[int, ...]) -> _Build:
        """Compiling adds assumptions about sizes, so each build has a shape environment of its own."""
        mode, sizes = symbolic_sizes(hints)

        def run(*used: Any) -> list[Any]:
            given = dict(zip(self._used, used, strict=True))
            results = self._module(*(given.get(position) for position in range(len(self._arguments))))
            values = dict(zip(self._symbols, used, strict=False))
            nodes: Any = self._module.graph.output_node().args[0]
            pairs = zip(results, nodes, strict=True)
            return [
                None if t is None else with_strides(t, Spec.of(node.meta["val"]), values) for t, node in pairs
            ]

        with _torch.untouched_by_caller(), torch.no_grad(), default_dtype(self._default_dtype):
            with mode, _torch.python_dispatcher():
                examples, pure = self._examples(sizes), _torch.functionalised(run)
                table = with_faster_products(inductor.decompositions())
                module = make_fx(lambda *used: pure(*used), table)(*examples)
            compiled = inductor.compile_graph(module, examples, mode)
        self._builds.append(_Build(assumptions(mode, sizes), compiled))
        return self._builds[-1]

    def usage(self, sizes: tuple[int, ...]) -> GraphMemory:
        compiled = (self._find(sizes) or self._build(sizes)).compiled
        nbytes, last_steps = [0] * len(self._arguments), [-1] * len(self._arguments)
        if not hasattr(compiled, "source_code"):  # Inductor hands back a graph without operators as it is
            return GraphMemory([0], nbytes, last_steps)
        with _torch.untouched_by_caller(), _torch.FakeTensorMode(allow_non_fake_inputs=True):
            found = rehearse(compiled.source_code, compiled.constants or {}, self._examples(sizes))
        for index, position in enumerate(self._used):
            nbytes[position], last_steps[position] = found.argument_bytes[index], found.last_steps[index]
        return GraphMemory(found.made_bytes, nbytes, last_steps)
