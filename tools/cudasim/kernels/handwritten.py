"""Kernels that a program launches itself, as `kernel[grid](...)`."""

from types import ModuleType
from typing import Any


def install(triton: ModuleType) -> None:
    compile_and_launch = triton.JITFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # Not at the top: Triton may be imported before torch is, or while it is.
        import torch

        from cudasim.kernels.launch import compiles, launch, muted

        compiled = None
        if compiles():
            with muted():
                compiled = compile_and_launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            # The other keywords, such as num_warps, are for the compiler.
            named = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
            bound = kernel.signature.bind(*args, **named)
            bound.apply_defaults()
            arguments = dict(bound.arguments)
            blocks = grid(arguments) if callable(grid) else grid
            launch(kernel, arguments, lambda: (blocks, {}), torch.cuda.current_stream().cuda_stream)
        return compiled

    triton.JITFunction.run = run
    # All of a kernel's configurations cost the same here, so Triton's tuner takes the first.
    triton.runtime.Autotuner._bench = lambda *args, **kwargs: [0.0, 0.0, 0.0]
