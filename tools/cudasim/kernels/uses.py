"""Finds which arguments a kernel loads from and stores to, by following names through its source."""

import ast
from collections import Counter
from dataclasses import dataclass
from typing import Any

from triton import JITFunction


@dataclass(frozen=True)
class Uses:
    """How many places in the source load from each argument, and how many store to it."""

    loads: Counter[str]
    stores: Counter[str]


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class _Follower(ast.NodeVisitor):
    def __init__(self, kernel: Any) -> None:
        self._globals = kernel.fn.__globals__
        self._origins = {name: {name} for name in kernel.arg_names}
        self.uses = Uses(Counter(), Counter())

    def _origins_of(self, node: ast.AST) -> set[str]:
        """The arguments that this expression may point into."""
        if isinstance(node, ast.Name):
            return self._origins.get(node.id, set())
        if isinstance(node, ast.Call) and _name_of(node) == "load":
            return set()
        return set().union(*map(self._origins_of, ast.iter_child_nodes(node)))

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        origins = self._origins_of(node.value)
        for name in (part for target in node.targets for part in ast.walk(target)):
            if isinstance(name, ast.Name):
                self._origins[name.id] = self._origins.get(name.id, set()) | origins

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        name = _name_of(node)
        callee = self._globals.get(name)
        if isinstance(callee, JITFunction):
            self._add_callee(node, callee)
        elif node.args:
            if name == "load" or name.startswith("atomic_"):
                self.uses.loads.update(self._origins_of(node.args[0]))
            if name == "store" or name.startswith("atomic_"):
                self.uses.stores.update(self._origins_of(node.args[0]))

    def _add_callee(self, call: ast.Call, callee: Any) -> None:
        given = dict(zip(callee.arg_names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
        inner = uses_of(callee)
        for ours, theirs in ((self.uses.loads, inner.loads), (self.uses.stores, inner.stores)):
            for parameter in theirs.keys() & given.keys():
                ours.update(self._origins_of(given[parameter]))


# By the plain function, since hashing a kernel hashes all the source that it depends on.
_found: dict[Any, Uses] = {}


def uses_of(kernel: Any) -> Uses:
    if kernel.fn not in _found:
        follower = _Follower(kernel)
        follower.visit(ast.parse(kernel.src))
        _found[kernel.fn] = follower.uses
    return _found[kernel.fn]
