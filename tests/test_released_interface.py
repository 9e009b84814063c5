"""A program written against the first release, fe1d4b1, still finds every name, argument and flag.

The tables are that release's. Add a later release's to them, and never change or remove an entry.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil

import pytest
import torch

import tightfit
from tightfit.cli import checkpoint, plan

TRAINER = "tightfit.integrations.huggingface:Trainer"
STRATEGY = "tightfit.integrations.lightning:TightfitStrategy"

SIGNATURES = {
    "tightfit:fit": "target, budget=None, *, optimizer=None, checkpoints=None, offload=None, outputs=None, "
    "compile=None, cuda_graphs=False",
    "tightfit:checkpoint_here": "tensor",
    "tightfit:plan_for": "fitted, /, *args, **kwargs",
    "tightfit:plan_of": "fitted",
    "tightfit:stats_of": "fitted",
    "tightfit:release": "fitted",
    "tightfit:BudgetError": "message, budget, needed",
    "tightfit:Plan.to_json": "self",
    "tightfit:Plan.plot": "self, path",
    "tightfit:shard": "optimizer, model=None, *, group=None, stage=2, layout='auto', bucket_size='25MiB', "
    "overlap=True, max_grad_norm=None, state_device=None",
    "tightfit:ShardedOptimizer": "optimizer, model, *, group, stage, layout, bucket_size, overlap, "
    "max_grad_norm, state_device",
    "tightfit:ShardedOptimizer.add_param_group": "self, param_group",
    "tightfit:ShardedOptimizer.step": "self, closure=None",
    "tightfit:ShardedOptimizer.zero_grad": "self, set_to_none=True",
    "tightfit:ShardedOptimizer.clip_grad_norm_": "self, max_norm",
    "tightfit:ShardedOptimizer.no_sync": "self",
    "tightfit:ShardedOptimizer.memory": "self",
    "tightfit:ShardedOptimizer.state_dict": "self",
    "tightfit:ShardedOptimizer.load_state_dict": "self, state_dict",
    "tightfit:save": "path, state, *, policy=None, background=False",
    "tightfit:load": "path, into=None, *, strict=True",
    "tightfit:latest": "folder",
    "tightfit:prune": "folder, keep",
    "tightfit:SaveHandle.wait": "self",
    "tightfit:ByRank": "",
    "tightfit:MaxShardSize": "size",
    "tightfit:Piece": "key, dtype, global_shape, offset, shape",
    "tightfit:Piece.split": "self, axis, at",
    TRAINER: "*args, sharding=None, checkpoint_policy=None, **kwargs",
    f"{TRAINER}.train": "self, resume_from_checkpoint=None, *args, **kwargs",
    STRATEGY: "*, sharding=None, checkpoint_policy=None, **launch",
    f"{STRATEGY}.save_checkpoint": "self, checkpoint, filepath, storage_options=None",
    f"{STRATEGY}.load_checkpoint": "self, checkpoint_path, weights_only=None",
    f"{STRATEGY}.remove_checkpoint": "self, filepath",
}

BASES = {
    "BudgetError": RuntimeError,
    "CheckpointError": RuntimeError,
    "ShardedOptimizer": torch.optim.Optimizer,
}

# Of what the functions above return. Where a class is defined is not promised.
ATTRIBUTES = {
    "tightfit:Plan": "budget peak floor unconstrained seconds segments",
    "tightfit:Piece": "key dtype global_shape offset shape nbytes",
    "tightfit:ByRank": "description",
    "tightfit.planner.plan:PlannedSegment": "name variant span held_bytes offloaded_bytes seconds action",
    "tightfit.api:Stats": "captures compiles plans steps eager_regions",
    "tightfit.api:EagerRegion": "where why",
    "tightfit.zero.footprint:Memory": "parameters gradients state",
}

LAUNCH_OPTIONS = (
    "accelerator parallel_devices cluster_environment precision_plugin process_group_backend timeout "
    "start_method"
)

DTYPES = ["float32", "bfloat16", "float16"]
# A command's positional arguments, and for each flag: its number of values, its default and its choices.
COMMANDS = {
    "plan": (
        ["model"],
        {
            "--batch": (None, 1, []),
            "--length": (None, None, []),
            "--budget": (None, None, []),
            "--device": (None, None, ["cpu", "cuda"]),
            "--dtype": (None, None, DTYPES),
            "--autocast": (None, None, ["bfloat16", "float16"]),
            "--optimizer": (None, "adamw", ["adamw", "adafactor", "sgd", "momentum"]),
            "--lora": (None, None, []),
            "--ranks": (None, None, []),
            "--offload": (None, None, []),
            "--outputs": ("+", None, []),
            "--compile": (0, None, []),
            "--no-compile": (0, None, []),
            "--steps": (None, None, []),
            "--json": (0, False, []),
            "--report": (None, None, []),
        },
    ),
    "checkpoint inspect": (["path"], {"--tensors": (0, False, [])}),
    "checkpoint verify": (["path"], {}),
    "checkpoint reshard": (["path", "destination"], {"--max-shard-size": (None, None, [])}),
    "checkpoint export": (
        ["path", "destination"],
        {"--key": (None, None, []), "--max-shard-size": (None, "5GB", []), "--dtype": (None, None, DTYPES)},
    ),
}


def test_names_and_bases():
    for module, _, name in (path.partition(":") for path in SIGNATURES):
        assert name.partition(".")[0] in importlib.import_module(module).__all__
    for name, base in BASES.items():
        assert name in tightfit.__all__ and issubclass(getattr(tightfit, name), base)


def test_signatures():
    for path, text in SIGNATURES.items():
        then = inspect.signature(eval(f"lambda {text}: None")).parameters
        now = inspect.signature(pkgutil.resolve_name(path)).parameters
        for position, (name, old) in enumerate(then.items()):
            assert name in now and (now[name].kind, now[name].default) == (old.kind, old.default), (
                path,
                name,
            )
            assert old.kind > old.VAR_POSITIONAL or list(now).index(name) == position, (path, name)
        for new in (now[name] for name in now.keys() - then.keys()):
            assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD), (
                path,
                new,
            )


def test_attributes():
    for path, names in ATTRIBUTES.items():
        kind = pkgutil.resolve_name(path)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        assert set(names.split()) <= {*dir(kind), *(field.name for field in fields)}, path


def test_the_strategys_launch_options():
    options = dict.fromkeys(LAUNCH_OPTIONS.split()) | {"start_method": "popen"}
    assert pkgutil.resolve_name(STRATEGY)(**options).strategy_name == "tightfit"


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers()
    plan.add_to(commands)
    checkpoint.add_to(commands)
    for word in command.split():
        parser = parser._subparsers._group_actions[0].choices[word]
    positionals, flags = COMMANDS[command]
    assert [action.dest for action in parser._actions if action.required] == positionals
    for flag, (count, default, choices) in flags.items():
        action = parser._option_string_actions[flag]
        assert (action.nargs, action.default) == (count, default), flag
        assert action.choices is None or (choices and set(choices) <= set(action.choices)), flag


def test_the_classes_that_the_pickle_of_a_fitted_model_names():
    options = pkgutil.resolve_name("tightfit.runtime.options:Options")
    budget = pkgutil.resolve_name("tightfit.runtime.room:Budget")
    model = torch.nn.Linear(2, 2)
    model.forward = object.__new__(pkgutil.resolve_name("tightfit.api:_Forward"))
    model.forward.__setstate__((None, model, options(budget(1 << 20), *[None] * 5, False), False))
    model(torch.ones(2)).sum().backward()
    assert tightfit.plan_of(model).budget == 1 << 20
