"""Modules, optimizers, schedulers and the rest resume exactly, or are refused untouched."""

import copy

import pytest
import torch
from checkpoint.support import Tied, assert_same, data_files, tensor_bytes, train
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import tightfit
from tightfit import CheckpointError


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim == 2]


OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "AdamW": lambda model: optim.AdamW(model.parameters(), lr=0.1, amsgrad=True),
    "fused": lambda model: optim.AdamW(model.parameters(), lr=0.1, fused=True),
    "tensor lr": lambda model: optim.Adam(model.parameters(), lr=torch.tensor(0.1)),
    "named": lambda model: optim.Adam(model.named_parameters(), lr=0.1),
    "NAdam": lambda model: optim.NAdam(model.parameters(), lr=0.1),
    "ASGD": lambda model: optim.ASGD(model.parameters(), lr=0.1),
    "Adagrad": lambda model: optim.Adagrad(model.parameters(), lr=0.1),
    "Adafactor": lambda model: optim.Adafactor(model.parameters(), lr=0.1),
    "Muon": lambda model: optim.Muon(matrices(model), lr=0.1),
    "sharded": lambda model: tightfit.shard(optim.AdamW(model.parameters(), lr=0.1), model, bucket_size=100),
}
SCHEDULERS = {
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step)),
    "multi-step": lambda o: schedules.MultiStepLR(o, [2, 4]),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, total_steps=9),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.CosineAnnealingLR(o, 5)], [2]
    ),
}


def assert_resumes(folder, make_optimizer, make_scheduler, dtype=torch.float32):
    def build(seed):
        model = Tied(seed).to(dtype)
        optimizer = make_optimizer(model)
        return {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}

    first, fresh, used = build(0), build(1), build(2)
    train(steps=range(3), **first)
    tightfit.save(folder, {**first, "step": 3})
    train(steps=range(3, 6), **first)
    train(steps=range(7), **used)
    for resumed in (fresh, used):
        addresses = [parameter.data_ptr() for parameter in resumed["model"].parameters()]
        assert tightfit.load(folder, resumed) == {**resumed, "step": 3}
        assert addresses == [parameter.data_ptr() for parameter in resumed["model"].parameters()]
        train(steps=range(3, 6), **resumed)
        assert_same(resumed["model"].state_dict(), first["model"].state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_resume_exactly(tmp_path, name, dtype):
    assert_resumes(tmp_path, OPTIMIZERS[name], SCHEDULERS["lambda"], dtype)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_resume_exactly(tmp_path, name):
    assert_resumes(tmp_path, OPTIMIZERS["AdamW"], SCHEDULERS[name])


def trained(steps=2, seed=0, make=OPTIMIZERS["AdamW"]):
    model = Tied(seed)
    state = {"model": model, "optimizer": make(model)}
    train(steps=range(steps), **state)
    return state


def values_of(state):
    return copy.deepcopy({name: value.state_dict() for name, value in state.items()})


def test_lbfgs_with_its_lists_of_tensors(tmp_path):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.arange(12).view(2, 6))
            loss.backward()
            return loss

        optimizer.step(closure)

    first, second = (trained(0, seed, lambda m: optim.LBFGS(m.parameters(), max_iter=3)) for seed in (0, 1))
    step(**first)
    tightfit.save(tmp_path, first)
    tightfit.load(tmp_path, second)
    step(**first)
    step(**second)
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_a_scaler_a_plateau_and_generators(tmp_path):
    def build():
        weight = torch.ones(1, requires_grad=True)
        optimizer = optim.SGD([weight], lr=1)
        plateau = schedules.ReduceLROnPlateau(optimizer)
        return (
            weight,
            optimizer,
            {"scaler": torch.amp.GradScaler("cpu", growth_interval=2), "plateau": plateau},
        )

    weight, optimizer, first = build()
    for _ in range(3):
        first["scaler"].scale(weight.sum()).backward()
        first["scaler"].step(optimizer)
        first["scaler"].update()
    tightfit.save(tmp_path, {**first, "random": torch.default_generator})
    expected = torch.rand(3)
    *_, second = build()
    tightfit.load(tmp_path, {**second, "random": torch.default_generator})
    assert torch.equal(torch.rand(3), expected)
    assert second["scaler"].get_scale() == 2.0**17
    assert_same(values_of(second), values_of(first))


def test_without_into_objects_come_back_as_state_dicts_that_torch_loads(tmp_path):
    first, second = trained(), trained(0, seed=1)
    tightfit.save(tmp_path, first)
    loaded = tightfit.load(tmp_path)
    assert_same(loaded["model"], first["model"].state_dict())
    assert loaded["model"]["head.weight"] is loaded["model"]["embedding.weight"]
    assert set(loaded["optimizer"]["state"]) == {name for name, _ in first["model"].named_parameters()}
    for name, value in second.items():
        value.load_state_dict(loaded[name])
    for state in (first, second):
        train(steps=[5], **state)
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_objects_take_their_own_saved_state_dicts(tmp_path):
    first, second = trained(), trained(0, seed=1)
    tightfit.save(tmp_path, values_of(first))
    tightfit.load(tmp_path, second)
    assert_same(values_of(second), values_of(first))


def test_optimizer_state_follows_names_and_not_positions(tmp_path):
    first = trained()
    second = trained(0, 1, lambda model: optim.AdamW(list(model.parameters())[::-1]))
    tightfit.save(tmp_path, first)
    tightfit.load(tmp_path, second)
    for state in (first, second):
        train(steps=[5], **state)
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_an_optimizer_without_its_model_is_matched_by_position(tmp_path):
    first = trained()
    for saved, wanted in ((["optimizer"], ["model", "optimizer"]), (["model", "optimizer"], ["optimizer"])):
        second = trained(0)
        tightfit.save(
            tmp_path, {"model": first["model"].state_dict()} | {name: first[name] for name in saved}
        )
        tightfit.load(tmp_path, {name: second[name] for name in wanted})
        assert_same(second["optimizer"].state_dict(), first["optimizer"].state_dict())


def test_loading_an_unstepped_optimizer_forgets_later_state(tmp_path):
    tightfit.save(tmp_path, trained(0))
    later = trained()
    tightfit.load(tmp_path, later)
    assert not later["optimizer"].state


def test_every_misfit_is_reported_before_anything_is_changed(tmp_path):
    saved = trained()
    saved["model"].register_buffer("old", torch.ones(1))
    tightfit.save(tmp_path, {**saved, "count": torch.tensor(1), "step": 2})
    model = Tied(1)
    model.layers[0], model.layers[1] = nn.Linear(7, 5), nn.Linear(5, 1)
    model.register_buffer("new", torch.ones(1))
    state = {"model": model, "optimizer": optim.AdamW(model.parameters())}
    train(steps=[0], **state)
    before = values_of(state)
    with pytest.raises(CheckpointError, match="nothing was changed") as caught:
        tightfit.load(tmp_path, {**state, "count": torch.tensor(0.0), "step": torch.tensor(0), "epoch": 0})
    for line in [
        "model/layers.0.weight has the shape [5, 7] here, but [11, 7] in the checkpoint",
        "model/layers.0.bias has the shape [5] here",
        "model/layers.1.weight has the shape [1, 5] here",
        "model/new is missing",
        "model/old is in the checkpoint, but unexpected",
        "optimizer/state/layers.0.bias is for the shape [5] here",
        "count is float32 here, but int64",
        "step is a tensor here",
        "epoch is missing",
    ]:
        assert line in str(caught.value)
    assert_same(values_of(state), before)


def test_not_strict_loads_what_matches_and_warns_but_still_refuses_shapes(tmp_path):
    first, second = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}), nn.ModuleDict()
    second.update({"a": nn.Linear(2, 2), "c": nn.Linear(2, 2)})
    kept = copy.deepcopy(second["c"].state_dict())
    tightfit.save(tmp_path, {"model": first})
    with pytest.warns(UserWarning, match=r"model/c.weight is missing.*model/b.weight .* unexpected"):
        tightfit.load(tmp_path, {"model": second}, strict=False)
    assert_same(second["a"].state_dict(), first["a"].state_dict())
    assert_same(second["c"].state_dict(), kept)
    with pytest.raises(CheckpointError, match="has the shape"):
        tightfit.load(tmp_path, {"model": nn.ModuleDict({"a": nn.Linear(3, 2)})}, strict=False)


@pytest.mark.parametrize("name", ["AdamW", "sharded"])
def test_not_strict_leaves_the_state_of_parameters_that_the_checkpoint_lacks(tmp_path, name):
    def moments(state):
        tightfit.save(tmp_path / "seen", state)
        return tightfit.load(tmp_path / "seen")["optimizer"]["state"]

    first = trained(make=lambda model: optim.AdamW(model.layers.parameters()))
    second = trained(5, 1, OPTIMIZERS[name])
    expected = moments(second) | moments(first)
    tightfit.save(tmp_path / "part", first)
    with pytest.warns(UserWarning, match="optimizer/state/gain is missing"):
        tightfit.load(tmp_path / "part", second, strict=False)
    torch.testing.assert_close(moments(second), expected, rtol=0, atol=0)


def test_another_optimizers_state_is_not_taken_even_when_not_strict(tmp_path):
    tightfit.save(tmp_path, trained())
    other = trained(1, 1, OPTIMIZERS["SGD"])
    before = values_of(other)["optimizer"]
    with pytest.raises(CheckpointError, match="optimizer is SGD here, but AdamW"):
        tightfit.load(tmp_path, other)
    with pytest.warns(UserWarning, match="optimizer is SGD here, but AdamW"):
        tightfit.load(tmp_path, other, strict=False)
    assert_same(other["optimizer"].state_dict(), before)


def test_ties(tmp_path):
    tied, untied = Tied(0), Tied(1)
    untied.head.weight = nn.Parameter(torch.zeros(13, 7))
    tightfit.save(tmp_path, {"model": untied})
    with pytest.raises(CheckpointError, match=r"head.weight is tied to model/embedding.weight here"):
        tightfit.load(tmp_path, {"model": tied})

    tightfit.save(tmp_path, {"model": tied})
    assert sum(map(tensor_bytes, data_files(tmp_path))) == sum(p.nbytes for p in tied.parameters())
    tightfit.load(tmp_path, {"model": untied})
    assert_same(untied.state_dict(), tied.state_dict())

    tightfit.save(tmp_path, {"model": untied})  # equal, though stored apart
    other = Tied(2)
    tightfit.load(tmp_path, {"model": other})
    assert other.head.weight is other.embedding.weight
    assert_same(other.state_dict(), tied.state_dict())


def test_precision_may_change_on_load(tmp_path):
    first, model = trained(), Tied(1).bfloat16()
    second = {"model": model, "optimizer": OPTIMIZERS["AdamW"](model)}
    tightfit.save(tmp_path, first)
    tightfit.load(tmp_path, second)
    expected = {"model": Tied(2).bfloat16()}
    expected["optimizer"] = OPTIMIZERS["AdamW"](expected["model"])
    for name, value in expected.items():
        value.load_state_dict(first[name].state_dict())
    assert_same(values_of(second), values_of(expected))


def test_a_plain_optimizer_says_that_it_drops_master_weights(tmp_path):
    first, second = Tied(0).bfloat16(), Tied(1).bfloat16()
    sharded, plain = OPTIMIZERS["sharded"](first), optim.AdamW(second.parameters())
    train(first, sharded, range(2))
    tightfit.save(tmp_path, {"model": first, "optimizer": sharded})
    with pytest.warns(UserWarning, match="master weights"):
        tightfit.load(tmp_path, {"model": second, "optimizer": plain})
    moment = tightfit.load(tmp_path)["optimizer"]["state"]["gain"]["exp_avg"]
    assert_same(plain.state[second.gain]["exp_avg"], moment.bfloat16())
    train(second, plain, [2])
    assert plain.state[second.gain]["step"] == 3


class Custom(nn.Module):
    def __init__(self, notes):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 2)).to(
            memory_format=torch.channels_last
        )
        self.doubled = torch.rand(2)
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "halved"] = self.doubled / 2

    def _load_from_state_dict(self, state, prefix, *args):
        self.doubled = state.pop(prefix + "halved") * 2
        super()._load_from_state_dict(state, prefix, *args)


def test_modules_with_their_own_saving_and_loading(tmp_path):
    first, second = Custom({"seen": torch.arange(5), "name": "a"}), Custom(None)
    first.norm(torch.randn(4, 3))
    tightfit.save(tmp_path, {"model": first})
    tightfit.load(tmp_path, {"model": second})
    assert_same(second.state_dict(), first.state_dict())


def test_wrappers_do_not_change_the_keys(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped(state):
        model = state["model"]
        model.layers[0] = checkpoint_wrapper(model.layers[0])
        model.layers[1] = torch.compile(model.layers[1], backend="eager")
        return {**state, "model": torch.compile(model, backend="eager")}

    first, second, third = trained(), trained(0, seed=1), trained(0, seed=2)
    expected = values_of(first)
    tightfit.save(tmp_path, wrapped(first))
    tightfit.load(tmp_path, second)
    assert_same(values_of(second), expected)
    tightfit.load(tmp_path, wrapped(third))
    assert_same(list(third["model"].parameters()), list(second["model"].parameters()))


def test_any_object_with_a_state_dict_may_change_its_form(tmp_path):
    class Loader:
        def __init__(self, order):
            self.order = order

        def state_dict(self):
            return {"order": self.order}

        def load_state_dict(self, state):
            self.order = state["order"]

    tightfit.save(tmp_path, {"data": [Loader(torch.arange(5))]})
    loader = Loader(torch.arange(2))
    tightfit.load(tmp_path, {"data": [loader]})
    assert_same(loader.order, torch.arange(5))


def test_plain_values_are_returned_and_put_into_the_dict(tmp_path):
    tightfit.save(
        tmp_path, {"x": torch.ones(2), "y": torch.ones(2), "step": 5, "log": {"best": 0.5, "n": [1]}}
    )
    into = {"x": torch.zeros(2), "step": 0}
    loaded = tightfit.load(tmp_path, into)
    assert loaded["x"] is into["x"]
    assert_same(loaded, {"x": torch.ones(2), "step": 5, "log": {"best": 0.5, "n": [1]}})
    assert into["step"] == 5


def test_a_load_between_forward_and_backward_is_noticed_by_autograd(tmp_path):
    model = Tied()
    tightfit.save(tmp_path, {"model": model})
    loss = model(torch.arange(12).view(2, 6))
    tightfit.load(tmp_path, {"model": model})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_destinations_without_memory_of_their_own_are_refused(tmp_path):
    tightfit.save(tmp_path, {"meta": torch.ones(3), "expanded": torch.ones(3)})
    with pytest.raises(
        CheckpointError, match=r"(?s)meta is on the meta device.*expanded is an expanded view"
    ):
        tightfit.load(tmp_path, {"meta": torch.ones(3, device="meta"), "expanded": torch.ones(1).expand(3)})


@pytest.mark.cuda
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "fused", "sharded"])
def test_resuming_on_a_gpu(tmp_path, name, background):
    def build(seed):
        model = Tied(seed).cuda()
        return {"model": model, "optimizer": OPTIMIZERS[name](model)}

    first, second = build(0), build(1)
    train(steps=range(3), **first)
    handle = tightfit.save(tmp_path, first, background=background)
    train(steps=range(3, 6), **first)
    handle.wait()
    tightfit.load(tmp_path, second)
    train(steps=range(3, 6), **second)
    torch.testing.assert_close(second["model"].state_dict(), first["model"].state_dict())
