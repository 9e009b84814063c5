"""Ties one step together: measure, plan, run, learn. Start reading at `step.py`."""
