import gc

import pytest
import torch

# Test workers run side by side, and the models are too small to gain from threads.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    gc.collect()
    gc.freeze()  # each first step collects garbage, which is slow among so many imported objects
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
