"""Records a settled program as CUDA graphs, and replays it."""
