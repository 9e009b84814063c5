"""Turns a kernel's source into a Python function on CPU tensors."""

import ast
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import triton.language as tl
from triton import JITFunction

from cudasim.kernels import language

_HELPERS = "torch._inductor.runtime.triton_helpers"
_DTYPES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
}


class _Module:
    """Stands in for one of Triton's modules, or for one that holds kernels."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = translated(getattr(self._module, name), name)
        setattr(self, name, found)
        return found


def translated(value: Any, name: str = "") -> Any:
    """What a kernel gets for a global or a constant."""
    if isinstance(value, ModuleType):
        return _Module(value)
    if isinstance(value, tl.constexpr):
        return translated(value.value)
    if isinstance(value, tl.dtype):
        return language.named(_DTYPES.get(value.name, value.name))
    if value is tl.PropagateNan or not callable(value):
        return value
    name = name or value.__name__
    module = getattr(value, "__module__", None) or ""
    if module == _HELPERS and name in language.HELPERS:
        return language.HELPERS[name]
    if module.startswith("triton."):
        return language.named(name)
    return function_of(value) if isinstance(value, JITFunction) else value


def _call(function: str, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(args), keywords or [])


class _Rewriter(ast.NodeTransformer):
    """Mends the places where Triton and torch read the same Python differently."""

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        """`a += b` makes a new block, and leaves other names for the old one alone."""
        self.generic_visit(node)
        return ast.Assign([node.target], ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("to", "cast"):
            return _call("_cast", node.func.value, *node.args, keywords=node.keywords)
        return node


def _cast(owner: Any, *args: Any, **kwargs: Any) -> Any:
    """Serves `x.to(dtype)`, `x.cast(dtype)` and `tl.cast(x, dtype)`."""
    given = args if isinstance(owner, _Module) else (owner, *args)
    return language.named("cast")(*given, **kwargs)


def _not(value: Any) -> Any:
    return value.logical_not() if isinstance(value, torch.Tensor) else not value


class _Globals(dict[str, Any]):
    """Translates each global when it is first used, so that one in a branch never taken cannot fail."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(_not=_not, _cast=_cast, range=language.named("range"))
        self._original = original

    def __missing__(self, name: str) -> Any:
        self[name] = translated(self._original[name])
        return self[name]


_functions: dict[Any, Callable[..., Any]] = {}


def function_of(kernel: Any) -> Callable[..., Any]:
    if kernel.fn not in _functions:
        tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(kernel.src)))
        defined: dict[str, Any] = {}
        scope = _Globals(kernel.fn.__globals__)
        definition = tree.body[0]
        definition.args.defaults, definition.returns = [], None
        exec(compile(tree, f"<kernel {definition.name}>", "exec"), scope, defined)
        function = defined[definition.name]
        function.__defaults__ = tuple(map(translated, kernel.fn.__defaults__ or ()))
        _functions[kernel.fn] = function
    return _functions[kernel.fn]
