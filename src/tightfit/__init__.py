"""Train an unmodified PyTorch model within a memory budget."""

from tightfit import _versions

with _versions.naming_what_is_missing():
    from tightfit.api import fit, plan_for, plan_of, release, stats_of
    from tightfit.capture.marks import checkpoint_here
    from tightfit.checkpoint.background import SaveHandle
    from tightfit.checkpoint.errors import CheckpointError
    from tightfit.checkpoint.history import latest, prune
    from tightfit.checkpoint.loading import load
    from tightfit.checkpoint.pieces import Piece
    from tightfit.checkpoint.policies import ByRank, MaxShardSize
    from tightfit.checkpoint.saving import save
    from tightfit.memory.budget import BudgetError
    from tightfit.planner.plan import Plan
    from tightfit.zero.optimizer import ShardedOptimizer, shard

__all__ = [
    "BudgetError",
    "ByRank",
    "CheckpointError",
    "MaxShardSize",
    "Piece",
    "Plan",
    "SaveHandle",
    "ShardedOptimizer",
    "checkpoint_here",
    "fit",
    "latest",
    "load",
    "plan_for",
    "plan_of",
    "prune",
    "release",
    "save",
    "shard",
    "stats_of",
]
