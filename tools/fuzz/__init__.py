"""Generates small modules and training loops, and compares `fit` with eager PyTorch on them.

    PYTHONPATH=tools python -m fuzz --seeds 0:2000 --jobs 2
    PYTHONPATH=tools python -m fuzz --shrink 17 > failing.py

`generate` fills the templates of `statements` and `steps` into a `Program`, which is source text, because
Dynamo reads bytecode. `check` runs that text in eager PyTorch and at three budgets, and `compare` judges
the two logs. `workers` gives each check a process, and `shrink` removes what a failure does not need.
"""
