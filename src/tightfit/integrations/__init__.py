"""`shard` and tightfit's checkpoints inside other libraries' training loops. Each module needs its extra."""
