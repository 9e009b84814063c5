"""Sharded checkpoints that survive a kill and load on any number of ranks.

A save passes through `collect`, `layout`, `policies`, `datafile` and `commit`; a load through
`manifest`, `restore` and `reader`. docs/checkpoint-format.md specifies what is on disk.
"""
