"""The pickle of a model that version 0.1 fitted looks for its budget's class here."""

from tightfit.memory.budget import Budget as Budget
