from dataclasses import replace
from math import prod

import pytest
import torch
from checkpoint.support import assert_same, contents, data_files, manifest_of, random_tensor, tensor_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

import tightfit
from tightfit import ByRank, CheckpointError, MaxShardSize, Piece
from tightfit.checkpoint.policies import apply_policy

EXAMPLE = {"a": torch.arange(6, dtype=torch.int32).view(3, 2), "b": torch.arange(6.0).view(3, 2, 1)}
WIDTHS = [torch.uint8, torch.bfloat16, torch.float32, torch.int64]


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(("cap", "files"), [(4, 12), (8, 6), (10, 6), (12, 4), (16, 3), (47, 2), ("1kB", 1)])
def test_the_fewest_files_under_the_cap(tmp_path, cap, files):
    tightfit.save(tmp_path, EXAMPLE, policy=MaxShardSize(cap))
    assert len(data_files(tmp_path)) == files
    assert_same(tightfit.load(tmp_path), EXAMPLE)


def test_an_element_larger_than_the_cap_gets_its_own_file_and_a_warning(tmp_path):
    state = {"wide": torch.arange(3), "narrow": torch.arange(5, dtype=torch.uint8)}
    with pytest.warns(UserWarning, match="one element of wide is larger than the cap"):
        tightfit.save(tmp_path, state, policy=MaxShardSize(4))
    assert sorted(map(tensor_bytes, data_files(tmp_path))) == [1, 4, 8, 8, 8]
    assert_same(tightfit.load(tmp_path), state)


def test_a_cap_meant_as_megabytes_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="a bare number is bytes"):
        tightfit.save(tmp_path, {"x": torch.zeros(1).expand(10**9)}, policy=MaxShardSize(500))


@pytest.mark.parametrize("size", [0, -1, 1.5, "big", None])
def test_a_cap_must_be_a_size(size):
    with pytest.raises((TypeError, ValueError), match="MaxShardSize: size"):
        MaxShardSize(size)


@st.composite
def boxes(draw):
    """Pieces as a rank is given them: boxes anywhere inside their tensors."""
    pieces = []
    for number in range(draw(st.integers(1, 5))):
        sides = draw(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5), st.integers(0, 2)), max_size=4))
        offset, shape = (tuple(side[i] for side in sides) for i in (0, 1))
        pieces.append(
            Piece(str(number), draw(st.sampled_from(WIDTHS)), tuple(map(sum, sides)), offset, shape)
        )
    return pieces


def coverage(pieces):
    """How many times each element is held, counted one by one."""
    counts = {}
    for piece in pieces:
        count = counts.setdefault(piece.key, torch.zeros(piece.global_shape, dtype=torch.int32))
        count[tuple(slice(a, a + n) for a, n in zip(piece.offset, piece.shape, strict=True))] += 1
    return {key: count.tolist() for key, count in counts.items()}


@pytest.mark.filterwarnings("ignore:.*larger than the cap")
@seeded(200)
@given(boxes(), st.integers(1, 300))
def test_max_shard_size_is_exact_capped_and_optimal(pieces, cap):
    files = MaxShardSize(cap)(pieces)
    assert coverage(piece for file in files for piece in file) == coverage(pieces)
    for file in files:
        assert sum(piece.nbytes for piece in file) <= cap or [prod(piece.shape) for piece in file] == [1]
    # A file has room for cap // width words of a width, so no packing can do better than this.
    alone = sum(prod(piece.shape) for piece in pieces if piece.dtype.itemsize > cap)
    least = max(
        -(-sum(p.nbytes for p in pieces if width <= p.dtype.itemsize <= cap) // (cap // width * width))
        for width in (1, 2, 4, 8)
        if width <= cap
    )
    assert len(files) == alone + least


def shattered(pieces, random):
    pieces = list(pieces)
    for _ in range(random.randrange(12)):
        index = random.randrange(len(pieces))
        if axes := [axis for axis, size in enumerate(pieces[index].shape) if size > 1]:
            axis = random.choice(axes)
            pieces[index : index + 1] = pieces[index].split(
                axis, random.randrange(1, pieces[index].shape[axis])
            )
    random.shuffle(pieces)
    return pieces


@seeded(200)
@given(boxes(), st.randoms(use_true_random=False))
def test_the_check_agrees_with_counting_every_element(pieces, random):
    answer = shattered(pieces, random)
    for index in random.sample(range(len(answer)), min(len(answer), random.randrange(3))):
        piece = answer[index]
        room = zip(piece.global_shape, piece.shape, strict=True)
        answer[index] = replace(piece, offset=tuple(random.randint(0, full - size) for full, size in room))
    if coverage(answer) == coverage(pieces):
        assert apply_policy(lambda _: [answer], pieces) == [answer]
    else:
        with pytest.raises(CheckpointError, match="wrong answer"):
            apply_policy(lambda _: [answer], pieces)


@seeded(40)
@given(boxes(), st.randoms(use_true_random=False))
def test_any_valid_answer_loads_back(tmp_path_factory, pieces, random):
    def scatter(given):
        parts = shattered(given, random)
        return [parts[0::3], [], parts[1::3], parts[2::3]]

    folder = tmp_path_factory.getbasetemp() / "scattered"
    state = {piece.key: random_tensor(piece.global_shape, piece.dtype) for piece in pieces}
    tightfit.save(folder, state, policy=scatter)
    assert_same(tightfit.load(folder), state)


WRONG = {
    "dropped": (lambda a, b: [[a]], "b: .*left out"),
    "half dropped": (lambda a, b: [[a, b.split(0, 1)[0]]], "b: .*left out"),
    "repeated": (lambda a, b: [[a, b], [a]], "a: .*repeated"),
    "one half twice": (lambda a, b: [[a.split(1, 1)[0]] * 2, [b]], "a: .*repeat some elements and leave"),
    "invented": (lambda a, b: [[a, b, replace(a, key="c")]], "c: is not among"),
    "recast": (lambda a, b: [[replace(a, dtype=torch.float32), b]], "a: its dtype changed"),
    "reshaped": (lambda a, b: [[replace(a, global_shape=(2, 3), shape=(2, 3)), b]], "a: its global shape"),
    "flattened": (lambda a, b: [[replace(a, offset=(0,), shape=(6,)), b]], "a: .*tuples of 2 ints"),
    "outside": (lambda a, b: [[replace(a, offset=(1, 0)), b]], "a: .*not inside"),
    "empty": (lambda a, b: [[a, b, replace(a, shape=(0, 2))]], "a: .*is empty"),
    "names": (lambda a, b: [["a", "b"]], "is not a Piece"),
    "flat list": (lambda a, b: [a, b], "list of lists"),
    "nothing": (lambda a, b: None, "list of lists"),
    "raises": (lambda a, b: a.split(0, 3), "failed: ValueError: Piece.split"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_answer_is_refused_before_anything_is_written(tmp_path, name):
    answer, message = WRONG[name]
    tightfit.save(tmp_path, {"step": 1})
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        tightfit.save(tmp_path, EXAMPLE, policy=lambda pieces: answer(*pieces))
    assert contents(tmp_path) == before


def test_the_manifest_records_the_description(tmp_path):
    def one_each(pieces):
        return [[piece] for piece in pieces]

    class Described(ByRank):
        description = "my own"

    policies = {"ByRank()": None, "MaxShardSize(2048)": MaxShardSize("2KiB"), "one_each": one_each}
    for description, policy in {**policies, "my own": Described()}.items():
        tightfit.save(tmp_path, EXAMPLE, policy=policy)
        assert manifest_of(tmp_path)["policy"] == description


def test_split():
    piece = Piece("w", torch.float16, (9, 9), (1, 2), (3, 4))
    left, right = piece.split(-1, 1)
    assert (left.offset, left.shape, left.nbytes) == ((1, 2), (3, 1), 6)
    assert (right.offset, right.shape, right.global_shape) == ((1, 3), (3, 3), (9, 9))
    for axis, at in [(2, 1), (0, 0), (0, 3)]:
        with pytest.raises(ValueError, match=r"Piece\.split"):
            piece.split(axis, at)
