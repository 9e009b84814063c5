"""`tightfit plan`: what a training step would do within a budget."""

from tightfit.cli.plan.command import add_to

__all__ = ["add_to"]
