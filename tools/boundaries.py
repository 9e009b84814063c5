"""Checks the rules of the package's layout that import-linter cannot see.

    python tools/boundaries.py [FOLDER]

It prints each breach as file:line with a remedy, and exits with 1 if there is any. It reads syntax only, so
it knows torch's objects by how they were imported, or by attribute names that torch is known to use.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "src" / "tightfit"

# What these names stand for in a file that does not say otherwise.
USUAL_NAMES = {
    "torch": "torch",
    "aten": "torch.ops.aten",
    "Tensor": "torch.Tensor",
    "nn": "torch.nn",
    "dist": "torch.distributed",
}
DEVICE_MODULE = re.compile(r"torch\.(cuda|xpu|mps)(\.|$)")
DEVICE_ATTRIBUTES = {"is_cuda", "is_xpu", "is_mps", "get_device_module"}
ALLOCATOR = re.compile(r"tightfit\._torch\.allocator(\.|$)")
PRIVATE_ATTRIBUTE = re.compile(
    r"""_(
        version | base | cdata | indices | values | grad | grad_fn | is_view | typed_storage  # tensors
      | make_subclass | make_wrapper_subclass | local_tensor | post_accumulate_grad_hooks
      | modules | parameters | buffers | non_persistent_buffers_set | apply  # modules
      | call_impl | compiled_call_impl | orig_mod | (forward|backward)_(pre_)?hooks
      | metadata | save_to_state_dict | load_from_state_dict | (load_)?state_dict_(pre_|post_)?hooks
      | schema | opname | overloadname | overloadpacket  # operators
      | sequence_nr | forward_cls | execution_engine | raw_saved_\w+  # autograd
      | optimizer_\w+_hooks | opt_called | step_supports_amp_scaling | wrapped_by_lr_sched  # optimizers
      | get_backend  # process groups
    )""",
    re.VERBOSE,
)

Breach = tuple[int, str]  # the line, and what is wrong there with its remedy


class Source:
    """One parsed file, which knows what its imported names stand for."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path  # from the package's folder, as in "device/cuda.py"
        self.nodes = list(ast.walk(ast.parse(text, path)))
        self._names = dict(USUAL_NAMES)
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias, name in zip(node.names, self.full_names(node), strict=True):
                    if alias.asname or isinstance(node, ast.ImportFrom):
                        self._names[alias.asname or alias.name] = name
        for node in self.nodes:
            match node:
                case ast.Assign([ast.Name(alias)], ast.Attribute() as value):  # ops = torch.ops.aten
                    for name in self.full_names(value):
                        if name.startswith("torch."):
                            self._names.setdefault(alias, name)

    def full_names(self, node: ast.AST) -> list[str]:
        """The dotted names that an import brings in, or the one that a name or an attribute reaches."""
        match node:
            case ast.Import(aliases):
                return [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                above = ["tightfit", *self.path.split("/")][:-level] if level else []
                return [".".join(filter(None, [*above, module, alias.name])) for alias in aliases]
            case ast.Name(name):
                return [self._names.get(name, name)]
        if access := attribute_access(node):
            return [f"{owner}.{access[1]}" for owner in self.full_names(access[0])]
        return []

    def references(self) -> Iterator[tuple[int, str]]:
        """Every imported name and every chain of attributes, each with its line."""
        for node in self.nodes:
            if isinstance(node, ast.stmt | ast.expr) and not isinstance(node, ast.Name):
                yield from ((node.lineno, name) for name in self.full_names(node))


def attribute_access(node: ast.AST) -> tuple[ast.expr, str] | None:
    """The object and the attribute's name, whether a dot or a built-in function reaches it."""
    match node:
        case ast.Attribute(owner, name):
            return owner, name
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]):
            return owner, name
    return None


def devices_told_apart(source: Source) -> Iterator[Breach]:
    if source.path.startswith("device/") or source.path == "_torch/allocator.py":
        return
    remedy = "only device/ tells kinds of device apart; ask backend_of(device), adding to Backend if need be"
    for line, name in source.references():
        if DEVICE_MODULE.match(name) or ALLOCATOR.match(name) or name == "torch.get_device_module":
            yield line, f"{name}: {remedy}"
    for node in source.nodes:
        if (access := attribute_access(node)) and access[1] in DEVICE_ATTRIBUTES:
            yield node.lineno, f"{access[1]}: {remedy}"
        elif isinstance(node, ast.Compare) and _tells_devices_apart([node.left, *node.comparators]):
            yield node.lineno, f"{ast.unparse(node)}: {remedy}"
        elif isinstance(node, ast.Match) and _is_device_type(node.subject):
            yield node.lineno, f"match {ast.unparse(node.subject)}: {remedy}"


def _is_device_type(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node).endswith("device.type")


def _tells_devices_apart(sides: list[ast.expr]) -> bool:
    # Meta is no device, but the lack of one.
    return any(map(_is_device_type, sides)) and "'meta'" not in map(ast.unparse, sides)


def private_torch_names(source: Source) -> Iterator[Breach]:
    if source.path.startswith("_torch/"):
        return
    remedy = "is private to torch; give it a name in _torch/, and use that"
    for line, name in source.references():
        root, *parts = name.split(".")
        if root == "torch" and any(part.startswith("_") and not part.endswith("__") for part in parts):
            yield line, f"{name} {remedy}"
    own = _attributes_set_on_self(source)
    for node in source.nodes:
        if (access := attribute_access(node)) and PRIVATE_ATTRIBUTE.fullmatch(name := access[1]):
            is_own = name in own and ast.unparse(access[0]) in ("self", "other")
            if not is_own:
                yield node.lineno, f"{name} {remedy}"


def _attributes_set_on_self(source: Source) -> set[str]:
    """A class of ours may have a `_version` too. One that it only reads is inherited, perhaps from torch."""
    own = set()
    for node in source.nodes:
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.FunctionDef(name):
                own.add(name)
            case ast.AnnAssign(ast.Name(name)):
                own.add(name)
    return own


def peaks_made_elsewhere(source: Source) -> Iterator[Breach]:
    if source.path == "planner/simulate.py":
        return
    for node in source.nodes:
        if isinstance(node, ast.Call) and any(
            "Outcome" in n.split(".") for n in source.full_names(node.func)
        ):
            yield node.lineno, "only the simulator makes an Outcome; call simulate() or Planner.outcome()"


def classes_without_docstrings(source: Source) -> Iterator[Breach]:
    for node in source.nodes:
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node):
            yield node.lineno, f"class {node.name} has no docstring; say in one sentence what it is for"


RULES = (devices_told_apart, private_torch_names, peaks_made_elsewhere, classes_without_docstrings)


def breaches(path: str, text: str) -> list[Breach]:
    """At most one for each rule and line, since every part of a dotted name would repeat it."""
    source = Source(path, text)
    return sorted(breach for rule in RULES for breach in dict(reversed(list(rule(source)))).items())


def main(package: Path = PACKAGE) -> int:
    files = sorted(package.rglob("*.py"))
    if not files:
        sys.exit(f"error: {package} has no Python files")
    found = [
        f"{os.path.relpath(file)}:{line}: {message}\n"
        for file in files
        for line, message in breaches(file.relative_to(package).as_posix(), file.read_text(encoding="utf-8"))
    ]
    sys.stdout.writelines(found)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:2])))
