"""Train an unmodified PyTorch model within a memory budget."""
