"""Kernels that Inductor generates. Its scheduling, its code and its wrapper are all the real ones."""

import functools
import math
from types import ModuleType
from typing import Any

from cudasim.kernels.launch import Layout, compiles, launch, muted
from cudasim.references import untraced

# Large enough to hide Python's cost for each operation, and small enough for the CPU's cache.
_BLOCK_ELEMENTS = 1 << 18
_PLAIN_GRIDS = ("Grid1D", "Grid2D", "Grid3D", "Grid2DWithYZOverflow")


def _large_blocks(source: str, sizes: dict[str, int], tuned: dict[str, Any]) -> dict[str, Any]:
    """A reduction takes whole rows, and other dimensions share what room is left."""
    blocks = dict(tuned)
    room = _BLOCK_ELEMENTS
    for prefix in ("r1_", "r0_", "x", "y", "z"):
        size, block = sizes.get(f"{prefix}numel"), f"{prefix.upper()}BLOCK"
        if not size:
            continue
        if prefix.startswith("r") or size <= room:
            chosen = size
        elif f"{prefix}mask = {prefix}index <" in source:
            chosen = room
        else:  # Inductor left the mask out, so the block must divide the size
            chosen = math.gcd(size, 1 << (room.bit_length() - 1))
        blocks[block] = chosen
        room = max(1, room // chosen)
    return blocks


def _layout(heuristics: ModuleType, tuner: Any, sizes: dict[str, int]) -> Layout:
    config = tuner.launchers[0].config if tuner.launchers else tuner.configs[0]
    settings = heuristics.config_to_dict(config)
    if tuner.inductor_meta["grid_type"] in _PLAIN_GRIDS:
        settings = _large_blocks(tuner.fn.src, sizes, settings)
    grid = heuristics.GridExpr.from_meta(tuner.inductor_meta, settings).eval_slow(sizes | settings)
    constants = tuner.triton_meta["constants"] | settings
    return grid, {name: constants[name] for name in tuner.fn.arg_names if name in constants}


def install(heuristics: ModuleType) -> None:
    tuners = heuristics.CachingAutotuner
    real_precompile, real_run = tuners.precompile, tuners.run

    def precompile(tuner: Any, *args: Any, **kwargs: Any) -> None:
        """Compiling is most of a cold start, and its product never runs."""
        if compiles():
            tuner.configs = tuner.configs and tuner.configs[:1]
            real_precompile(tuner, *args, **kwargs)

    @untraced
    def run(tuner: Any, *args: Any, stream: int, **kwargs: Any) -> None:
        if compiles():
            with muted():
                real_run(tuner, *args, stream=stream, **kwargs)
        names = [parameter.name for parameter in tuner.fn.params if not parameter.is_constexpr]
        extra = tuner.inductor_meta.get("extra_launcher_args", ())
        if extra:  # a hand-written kernel, whose grid follows its arguments
            given = dict(zip(names, args, strict=False)) | dict(zip(extra, args[-len(extra) :], strict=True))
        else:
            given = dict(zip(names, args, strict=False))
        sizes = {name: value for name, value in given.items() if isinstance(value, int)}
        counts = [size for name, size in sizes.items() if name.endswith("numel")]
        arguments = {name: given[name] for name in names}
        elements = math.prod(counts) if counts and not extra else math.inf
        launch(tuner.fn, arguments, functools.partial(_layout, heuristics, tuner, sizes), stream, elements)

    tuners.precompile, tuners.run = precompile, run
    # Inductor would cache such kernels without their source.
    tuners.is_statically_launchable = lambda tuner: False
