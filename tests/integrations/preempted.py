"""Runs a script as a torchrun worker whose last rank gets SIGKILL once, in the middle of training.

python preempted.py MARK_FILE STEP SCRIPT ARGUMENTS...
"""

import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

from tightfit import ShardedOptimizer

mark, fatal_step, steps = Path(sys.argv[1]), int(sys.argv[2]), itertools.count(1)


def preempt(optimizer, *_):
    if isinstance(optimizer, ShardedOptimizer) and next(steps) == fatal_step:
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1 and not mark.exists():
    register_optimizer_step_pre_hook(preempt)
sys.argv = sys.argv[3:]
runpy.run_path(sys.argv[0], run_name="__main__")
