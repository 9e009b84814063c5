"""Draws plans."""
