"""Runs plans: one scope for each forward in flight, one autograd node for each segment call."""
