"""Compiled code outlives its process."""

import models
from twins import both, twins
from witness import witnessed


def compile_and_check():
    """Returns how many graphs were found in the cache, and how many were not."""
    from torch._dynamo.utils import counters

    model, twin = twins(models.Net(lambda net, x: net.through(x).sum(), depth=1), compile=True)
    for _ in range(2):
        both(model, twin, lambda each: each(models.rows()).backward())
    return [counters["inductor"][f"fxgraph_cache_{event}"] for event in ("hit", "miss")]


def test_a_second_process_compiles_nothing_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    hits, misses = witnessed(compile_and_check)
    assert misses > 0
    assert witnessed(compile_and_check) == [hits + misses, 0]
    for path in (*tmp_path.glob("fxgraph/*/*/*"), *tmp_path.glob("*/*.main.so")):
        path.write_bytes(path.read_bytes()[:100])
    assert witnessed(compile_and_check)[1] > 0
