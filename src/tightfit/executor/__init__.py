"""Runs a planned program, forward and backward. It decides nothing."""
