"""Train an unmodified PyTorch model within a memory budget."""

from tightfit.checkpoint.background import SaveHandle
from tightfit.checkpoint.errors import CheckpointError
from tightfit.checkpoint.history import latest, prune
from tightfit.checkpoint.loading import load
from tightfit.checkpoint.pieces import Piece
from tightfit.checkpoint.policies import ByRank, MaxShardSize
from tightfit.checkpoint.saving import save
from tightfit.zero.optimizer import ShardedOptimizer, shard

__all__ = [
    "ByRank",
    "CheckpointError",
    "MaxShardSize",
    "Piece",
    "SaveHandle",
    "ShardedOptimizer",
    "latest",
    "load",
    "prune",
    "save",
    "shard",
]
