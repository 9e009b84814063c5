import pytest
import torch

from tightfit.device.snapshot import Snapshots, TensorHasher, bytes_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_snapshot_is_a_contiguous_host_copy_in_a_reused_buffer(device):
    tensors = [
        torch.arange(3, dtype=torch.uint8, device=device),
        torch.randn(1500, 1000, dtype=torch.float64, device=device).T,
        torch.tensor(2.5, device=device),
        torch.randn(4, dtype=torch.complex64, device=device).conj(),
    ]
    expected = [tensor.cpu().clone() for tensor in tensors]
    snapshots = Snapshots()
    copies = snapshots.take(tensors)
    for tensor in tensors:
        tensor.zero_()
    assert all(map(torch.equal, copies, expected))
    assert all(copy.is_cpu and copy.is_contiguous() for copy in copies)
    assert device == "cpu" or copies[0].is_pinned()
    assert snapshots.take(tensors[1:])[0].data_ptr() == copies[0].data_ptr()
    (larger,) = snapshots.take([torch.ones(4_000_000, device=device)])
    assert larger.eq(1).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [6, 1_500_000])
def test_a_snapshot_applies_a_pending_conjugation_or_negation(device, count):
    values = torch.complex(torch.arange(count * 1.0), torch.arange(count) + 1.0).view(2, -1)
    views = [torch.conj, lambda t: t.mH, lambda t: t.conj().imag, lambda t: t.conj()[:, ::2]]
    copies = Snapshots().take([view(values.to(device)) for view in views])
    assert all(torch.equal(copy, view(values)) for copy, view in zip(copies, views, strict=True))


def test_bytes_are_the_tensors_own_and_leave_it_resizable():
    tensor = torch.zeros(2, dtype=torch.bfloat16)
    bytes_of(tensor)[2:] = b"\x80\x3f"
    assert tensor.tolist() == [0, 1]
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("device", DEVICES)
def test_fingerprints_follow_the_bits_and_not_the_strides(device):
    tensor = torch.zeros(5, 4, device=device)
    tensor[0, 1] = 1
    variants = [tensor, tensor.roll(1), tensor.where(tensor != 0, -0.0)]
    assert len({TensorHasher().of([variant]) for variant in variants}) == 3
    assert TensorHasher().of([tensor.T]) == TensorHasher().of([tensor.T.contiguous()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_the_sums_that_stand_for_a_gpu_tensor_see_every_flipped_bit(device, dtype):
    data = torch.randint(256, (16,), dtype=torch.uint8, device=device)
    weighted_sums = TensorHasher().weighted_sums
    seen = {tuple(map(int, weighted_sums(data.view(dtype))))}
    for bit in range(128):
        flipped = data.clone()
        flipped[bit // 8] ^= 1 << bit % 8
        seen.add(tuple(map(int, weighted_sums(flipped.view(dtype)))))
    assert len(seen) == 129
