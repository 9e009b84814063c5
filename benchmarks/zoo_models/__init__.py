"""The architectures that benchmarks/zoo.py measures: small, with random weights and no downloads."""

from zoo_models import text, multimodal, diffusion, images  # isort: skip (the order of the table)
from zoo_models.entry import CATALOGUE, Entry, Job

__all__ = ["CATALOGUE", "Entry", "Job", "diffusion", "images", "multimodal", "text"]
