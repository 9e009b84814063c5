"""What goes in comes back, bit for bit, and anything else is refused by key."""

import enum
import math
import random
from collections import Counter, OrderedDict, defaultdict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint.support import assert_same, bits, data_files, random_tensor, tensor_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

import tightfit
from tightfit import CheckpointError


def dtypes_of_safetensors():
    found = []
    for dtype in sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str):
        try:
            safetensors.torch.save({"x": torch.zeros(16, dtype=torch.uint8).view(dtype)})
        except Exception:  # it has no one type for a dtype that it lacks
            continue
        found.append(dtype)
    assert len(found) >= 20
    return found


@pytest.mark.parametrize("dtype", dtypes_of_safetensors(), ids=str)
@pytest.mark.parametrize("policy", [None, tightfit.MaxShardSize(200)], ids=["whole", "sliced"])
def test_every_dtype_of_safetensors_in_every_arrangement(tmp_path, dtype, policy):
    base = random_tensor((5, 6, 7), dtype)
    state = {
        "dense": base,
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 3],
        "expanded": base[0, :1].expand(3, 7),
        "empty": random_tensor((3, 0, 2), dtype),
    }
    if dtype != torch.float4_e2m1fn_x2:
        state["0-d"] = base[1, 2, 3]
    tightfit.save(tmp_path, state, policy=policy)
    assert_same(tightfit.load(tmp_path), state)

    into = {"dense": random_tensor((7, 6, 5), dtype, seed=1).permute(2, 1, 0)}
    tightfit.load(tmp_path, into)
    assert_same(into["dense"], base)
    opened = {k: v for path in data_files(tmp_path) for k, v in safetensors.torch.load_file(path).items()}
    assert sum(tensor.nbytes for tensor in opened.values()) == sum(t.nbytes for t in state.values())
    if policy is None:
        assert_same(opened["permuted"], state["permuted"])


def test_lazy_conjugates_and_negations_keep_their_values(tmp_path):
    numbers = torch.randn(4, 3, dtype=torch.complex64)
    state = {"plain": numbers, "conjugate": numbers.conj(), "negated": numbers.conj().imag}
    for background in (False, True):
        tightfit.save(tmp_path, state, background=background).wait()
        assert_same(tightfit.load(tmp_path), state)


def test_tensors_larger_than_the_buffers_and_not_contiguous(tmp_path):
    state = {
        "wide": random_tensor((1_500_001, 3), torch.int16).T,
        "flat": random_tensor((9_000_001,), torch.uint8),
    }
    tightfit.save(tmp_path, state, policy=tightfit.MaxShardSize(7_000_003))
    into = {
        "wide": torch.zeros_like(state["wide"]),
        "flat": torch.zeros(9_000_001, 2, dtype=torch.uint8)[:, 1],
    }
    tightfit.load(tmp_path, into)
    assert_same(into, state)
    assert_same(tightfit.load(tmp_path), state)


def test_tied_tensors_are_stored_once_and_stay_tied(tmp_path):
    weight = torch.randn(4, 4)
    state = {"a": weight, "deep": [{"b": weight.detach()}], "transposed": weight.T, "copy": weight.clone()}
    tightfit.save(tmp_path, state)
    loaded = tightfit.load(tmp_path)
    assert_same(loaded, state)
    assert loaded["a"] is loaded["deep"][0]["b"]
    assert loaded["a"].data_ptr() != loaded["copy"].data_ptr()
    assert sum(map(tensor_bytes, data_files(tmp_path))) == 3 * weight.nbytes


def test_a_view_does_not_bring_its_whole_storage(tmp_path):
    tightfit.save(tmp_path, {"row": torch.zeros(1000, 10)[3]})
    assert [tensor_bytes(path) for path in data_files(tmp_path)] == [40]


def test_plain_values_come_back_as_they_went_in(tmp_path):
    state = {
        "numbers": [0, -1, 2**53, -(10**5000), 1.0, -0.0, 5e-324, math.inf, -math.inf, math.nan, True],
        "text": ["", "inf", "\0\n", "\ud800", "é😀", b"", bytes(range(256))],
        "forms": [(), [], {}, (1, [2, (3,)]), OrderedDict(b=1, a=2), Counter({3: 1}), torch.Size([2, 3])],
        "keys": {1: "int", "1": "str", None: 0, (1, "a"): 1, 2.5: 2, b"k": 3, False: 4},
        "like our own markers": [{"tensor": "x"}, {"float": "inf"}, {"per_rank": [1]}],
        "numpy": [np.float64(0.1), np.int32(7), np.bool_(True), np.arange(6).reshape(2, 3).T, np.array(1.5)],
        "random": [random.Random(1).getstate(), np.random.RandomState(1).get_state()],
        7: None,
    }
    tightfit.save(tmp_path, state)
    assert_same(tightfit.load(tmp_path), state)
    assert data_files(tmp_path) == []


def test_keys_that_look_alike_stay_apart(tmp_path):
    names = [
        "a/b",
        "a%2Fb",
        1,
        "1",
        "[1]",
        "",
        "[]",
        "__metadata__",
        "x@0",
        "x",
        "\ud800",
        "é",
        "%D800",
        None,
    ]
    state = {name: torch.full((3,), number) for number, name in enumerate(names)}
    state["a"] = {"b": torch.full((3,), -1)}
    for policy in (None, tightfit.MaxShardSize(40)):
        tightfit.save(tmp_path, state, policy=policy)
        assert_same(tightfit.load(tmp_path), state)
        opened = [t for path in data_files(tmp_path) for t in safetensors.torch.load_file(path).values()]
        assert sum(map(len, opened)) == 3 * len(state)


KEYS = st.none() | st.integers() | st.text(max_size=4) | st.binary(max_size=2)
TREES = st.recursive(
    KEYS | st.booleans() | st.floats(allow_nan=False) | st.integers(0, 3).map(torch.arange),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(KEYS, TREES, max_size=4))
def test_any_tree_comes_back(tmp_path_factory, state):
    folder = tmp_path_factory.getbasetemp() / "tree"
    tightfit.save(folder, state)
    assert_same(tightfit.load(folder), state)


def cycle():
    items = []
    items.append(items)
    return items


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


REFUSED = {
    "object": object,
    "set": lambda: {1},
    "path": lambda: Path("x"),
    "function": lambda: len,
    "class": lambda: torch.nn.Linear,
    "enum": lambda: enum.IntEnum("Level", "LOW").LOW,
    "namedtuple": lambda: namedtuple("Point", "x")(1),
    "defaultdict": lambda: defaultdict(list),
    "object key": lambda: {object(): 1},
    "cycle": cycle,
    "deep": lambda: nested(100),
    "complex128": lambda: torch.zeros(1, dtype=torch.complex128),
    "sparse": lambda: torch.eye(2).to_sparse(),
    "meta": lambda: torch.empty(2, device="meta"),
    "freed": freed,
    "lazy": lambda: torch.nn.LazyLinear(2),
    "object array": lambda: np.array([None]),
    "large array": lambda: np.zeros(1 << 18),
}


def test_anything_else_is_refused_by_key_all_at_once_before_writing(tmp_path):
    state = {"fine": torch.ones(2), "bad": {name: make() for name, make in REFUSED.items()}}
    with pytest.raises(CheckpointError, match="nothing was written") as caught:
        tightfit.save(tmp_path / "new", state)
    assert [name for name in REFUSED if f"\n  bad/{name}" not in str(caught.value)] == []
    assert "fine" not in str(caught.value)
    assert not (tmp_path / "new").exists()


def test_the_deepest_state_that_saves_also_loads(tmp_path):
    state = {"x": nested(63)}
    tightfit.save(tmp_path, state)
    assert tightfit.load(tmp_path) == state


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: tightfit.save(path, torch.nn.Linear(1, 1)), "state must be a dict"),
        (lambda path: tightfit.save({"step": 1}, path), "a path or a URL"),
        (lambda path: tightfit.save("", {}), "a path or a URL"),
        (lambda path: tightfit.save(path, {}, policy="2GB"), "policy must be"),
        (lambda path: tightfit.save(path, {}, policy=tightfit.ByRank), "policy must be"),
        (lambda path: tightfit.save(Path("memory://run/a"), {}), "pathlib has shortened"),
        (lambda path: tightfit.save("nonesuch://run/a", {}), "nonesuch"),
        (lambda path: tightfit.load(path, torch.nn.Linear(1, 1)), "into must be a dict"),
        (lambda path: tightfit.load(path), "is not a checkpoint"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, call, message):
    with pytest.raises(CheckpointError, match=message):
        call(tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


def test_a_file_is_not_taken_for_a_folder(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(b"theirs")
    for call in (lambda: tightfit.save(path, {"step": 1}), lambda: tightfit.load(path)):
        with pytest.raises(CheckpointError, match=r"model\.pt is a file, .* is a folder"):
            call()
    assert path.read_bytes() == b"theirs"


def test_the_default_device_and_inference_mode_make_no_difference(tmp_path):
    with torch.inference_mode():
        state, into = {"x": torch.randn(3, 4).T}, {"x": torch.zeros(3, 4).T}
    with torch.device("meta"):
        tightfit.save(tmp_path, state, background=True).wait()
        tightfit.load(tmp_path, into)
        loaded = tightfit.load(tmp_path)
    assert bits(into["x"]) == bits(loaded["x"]) == bits(state["x"])
