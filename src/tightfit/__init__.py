"""Train an unmodified PyTorch model within a memory budget."""

from tightfit.zero.optimizer import ShardedOptimizer, shard

__all__ = ["ShardedOptimizer", "shard"]
