"""A segment in, a few ways to run it out, each with its cost."""
