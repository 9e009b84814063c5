"""Installs each part of the simulator right after the program imports what that part replaces.

So a program needs no import of its own, and pays nothing for what it does not use.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from cudasim.native import active

_PARTS = {
    "torch": "cudasim.operators",
    "torch._inductor.runtime.triton_heuristics": "cudasim.kernels.generated",
    "torch._inductor.runtime.benchmarking": "cudasim.kernels.benchmarks",
    "triton": "cudasim.kernels.handwritten",
}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _PARTS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(_PARTS[name]).install(module)

        spec.loader.exec_module = execute_and_install
        return spec


def install() -> None:
    if active():
        sys.meta_path.insert(0, _Finder)
