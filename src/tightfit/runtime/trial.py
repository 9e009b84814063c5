"""A forward that is run only to learn its plan, and then undone."""

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.capture.outputs import tensors_in
from tightfit.device.draws import drawing_again, random_state
from tightfit.planner.plan import Plan
from tightfit.runtime.fitted import Fitted, Work


def foresee(fitted: Fitted, work: Work) -> Plan:
    device = fitted.find_device(_torch.tensor_leaves((work.args, work.kwargs)))
    modules = [] if fitted.module is None else list(fitted.module.modules())
    buffers = [(module, name, b) for module in modules for name, b in module.named_buffers(recurse=False)]
    written: list[tuple[Tensor, Tensor]] = []
    try:
        with drawing_again(random_state(device)):
            result, scope = fitted.run(work, written)
        # The plan is for a caller that keeps only the loss, if there is one.
        scalars = [t for t in tensors_in(result) if t.requires_grad and t.numel() == 1]
        result = scalars or result
        return scope.governor.foresee().plan()
    finally:
        with torch.no_grad():
            for tensor, before in reversed(written):
                tensor.copy_(before)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
