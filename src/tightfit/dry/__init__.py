"""Plans a step on fake tensors, with the capture, variants and planner of a real one."""
