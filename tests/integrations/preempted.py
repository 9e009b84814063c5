"""torchrun, whose last rank gets SIGKILL once, just before a step of its optimizer.

    python preempted.py MARK_FILE STEP TORCHRUN_ARGUMENTS...

The workers are forked after the imports, which would otherwise be most of a tiny job's work.
"""

import gc
import itertools
import os
import signal
import sys
from pathlib import Path

from torch.distributed.run import main as torchrun
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

from tightfit import ShardedOptimizer

mark, fatal_step, steps = Path(sys.argv[1]), int(sys.argv[2]), itertools.count(1)


def preempt(optimizer, *_):
    last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    if last and isinstance(optimizer, ShardedOptimizer) and next(steps) == fatal_step and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_pre_hook(preempt)
gc.freeze()
torchrun(["--start-method=fork", "--run-path", *sys.argv[3:]])
