"""Costs and a budget in, a plan out. Plain data and arithmetic: nothing here imports torch."""
