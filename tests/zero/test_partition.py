import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tightfit.zero.partition import Partition


def params_of(sizes, dtype=torch.float32):
    return [torch.empty(size, dtype=dtype, device="meta", requires_grad=True) for size in sizes]


def owned(partition):
    return [
        (rank, part)
        for bundle in partition.bundles
        for bucket in bundle.buckets
        for rank, parts in enumerate(bucket.parts)
        for part in parts
    ]


@pytest.mark.parametrize(("layout", "owners"), [("whole", [1, 1, 1, 0]), ("ordered", [0, 1, 0, 1])])
def test_the_order_of_dealing(layout, owners):
    params, partition = params_of([1, 2, 3, 7]), Partition(layout, 2, 100)
    partition.add(params)
    owner_of = {part.param: rank for rank, part in owned(partition)}
    assert [owner_of[param] for param in params] == owners


@given(
    layout=st.sampled_from(["whole", "ordered", "slices"]),
    ranks=st.integers(1, 9),
    bucket_bytes=st.integers(1, 400),
    singles=st.lists(st.integers(1, 200), min_size=1, max_size=8),
    halves=st.lists(st.integers(1, 200), max_size=4),
)
def test_every_element_has_one_owner(layout, ranks, bucket_bytes, singles, halves):
    params = params_of(singles) + params_of(halves, torch.bfloat16)
    partition = Partition(layout, ranks, bucket_bytes)
    partition.add(params)
    for param in params:
        runs = [range(part.start, part.stop) for _, part in owned(partition) if part.param is param]
        assert sorted(index for run in runs for index in run) == list(range(len(param)))
        assert layout == "slices" or len(runs) == 1
    for bucket in (bucket for bundle in partition.bundles for bucket in bundle.buckets):
        assert {part.param.dtype for parts in bucket.parts for part in parts} == {bucket.dtype}
        if layout == "slices":
            assert bucket.even
            assert (sum(bucket.sizes) - ranks) * bucket.dtype.itemsize <= bucket_bytes
