"""Dynamo graphs in, programs of segment calls out."""
