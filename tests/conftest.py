import gc

import pytest
import torch

from tightfit.runtime.ledger import ledger_of

# Test workers run side by side, and the models are too small to gain from threads.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    ledger_of.cache_clear()  # what an earlier test left in flight must not count against this one
    gc.collect()
    gc.freeze()  # each first step collects garbage, which is slow among so many imported objects
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
