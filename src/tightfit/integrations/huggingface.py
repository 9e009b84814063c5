"""The Hugging Face `Trainer`, with `shard` in place of DDP and with tightfit's checkpoints.

A checkpoint is the usual `checkpoint-N` folder. The model's own files and `trainer_state.json` are written
first, and a tightfit checkpoint of all that resuming reads is committed last, so a folder that has a
manifest is complete.
"""

import os
import random
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tightfit.checkpoint import history
from tightfit.checkpoint.errors import CheckpointError
from tightfit.checkpoint.folders import folder_at
from tightfit.checkpoint.foreign import TRAINER_FOLDER
from tightfit.checkpoint.interruptions import refuse_mid_step
from tightfit.checkpoint.loading import load
from tightfit.checkpoint.names import unwrapped
from tightfit.checkpoint.policies import Policy
from tightfit.checkpoint.pretrained import ABOUT, facts_about
from tightfit.checkpoint.saving import save
from tightfit.checkpoint.team import everyone
from tightfit.device import draws
from tightfit.device.backends import HOST
from tightfit.integrations.sharding import Sharding
from tightfit.integrations.trainer_folders import RunFolders, is_ours, require_resumable
from tightfit.zero.optimizer import ShardedOptimizer

try:
    import accelerate  # type: ignore[import-untyped]
    import transformers
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"tightfit.integrations.huggingface needs {error.name}: pip install 'tightfit[huggingface]'",
        name=error.name,
    ) from error

__all__ = ["Trainer"]

_PREPARED = "_is_accelerate_prepared"
# If one of these were renamed, our version would never be called, and training would go wrong in silence.
_OVERRIDDEN = (
    "_wrap_model",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_save_checkpoint",
    "_finalize_training",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
)


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose arguments it takes, and two more.

    Args:
        sharding: Keyword arguments for `tightfit.shard`, such as `{"stage": 1}`.
        checkpoint_policy: The `policy` for `tightfit.save`.
    """

    def __init__(
        self,
        *args: Any,
        sharding: Mapping[str, Any] | None = None,
        checkpoint_policy: Policy | None = None,
        **kwargs: Any,
    ) -> None:
        if missing := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
            raise RuntimeError(
                f"Trainer: transformers {transformers.__version__} is not supported, since its Trainer has "
                f"no {', '.join(missing)}; install transformers 5.27"
            )
        self._sharding = Sharding(sharding, "Trainer", "TrainingArguments(max_grad_norm=...)")
        self._policy = checkpoint_policy
        self._folders = RunFolders()
        self._sharded: ShardedOptimizer | None = None
        self._resumed_random: dict[str, Any] | None = None
        self._trained: set[str] = set()  # the parameters of a PEFT model that have ever been trainable
        super().__init__(*args, **kwargs)
        self._refuse_conflicts()
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, JITCheckpointCallback):
                # It would save the last step's weights with this one's random state. It saves at the end too.
                vars(callback)["on_pre_optimizer_step"] = lambda *args, **kwargs: None

    def _refuse_conflicts(self) -> None:
        args, ranks = self.args, self.accelerator.num_processes
        optimizer = str(getattr(args.optim, "value", args.optim))
        launched = int(os.environ.get("WORLD_SIZE", ranks))
        conflicts = {
            f"it sees {args.n_gpu} GPUs in one process, and nn.DataParallel is not supported; start one "
            "process a GPU with torchrun, or set CUDA_VISIBLE_DEVICES to one": args.n_gpu > 1,
            f"{launched} processes were launched, but Accelerate has joined {ranks}; without GPUs, pass "
            "use_cpu=True in TrainingArguments": launched != ranks,
            "it shards the optimizer itself, so it cannot be used with FSDP, DeepSpeed or a "
            "parallelism_config; use transformers.Trainer for those": (
                self.is_fsdp_enabled or self.is_deepspeed_enabled or args.parallelism_config is not None
            ),
            f"optim={optimizer!r} updates weights during backward, before the gradients are averaged; "
            "choose another optimizer": "lomo" in optimizer or "layerwise" in optimizer,
            "save_on_each_node is not supported; all ranks write to one output_dir, which they must all "
            "see": args.save_on_each_node,
            "enable_jit_checkpoint is not supported on several ranks, which would each save at another "
            "moment; use save_steps": args.enable_jit_checkpoint and ranks > 1,
        }
        for reason, applies in conflicts.items():
            if applies:
                raise ValueError(f"Trainer: {reason}")

    # Training

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        """It is called once the optimizer exists, and just before Accelerate would add DDP."""
        if not training:
            return super()._wrap_model(model, training, dataloader)
        optimizer = self.optimizer
        while isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        assert optimizer is not None
        self._sharded = self._sharding.apply(optimizer, model)
        # Placing it would take all of the state to the device, even that which is kept on the host.
        self.optimizer = self.accelerator.prepare_optimizer(self._sharded, device_placement=False)
        # This mode adds autocast and no DDP. `prepare` leaves alone what has the mark.
        model = self.accelerator.prepare_model(model, evaluation_mode=True)
        for prepared in (model, self.optimizer):
            setattr(prepared, _PREPARED, True)
        return model

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._note_trainable()
        steps = self._sharded is None or self.accelerator.sync_gradients
        with nullcontext() if steps else self._sharding.accumulating(self._optimizer()):
            return super().training_step(*args, **kwargs)

    def _optimizer(self) -> ShardedOptimizer:
        if self._sharded is None:
            raise RuntimeError("Trainer: there is no sharded optimizer before train() is called")
        return self._sharded

    def _clip_to(self, max_norm: float) -> Tensor:
        self.accelerator.unscale_gradients(self._optimizer())
        return self._optimizer().clip_grad_norm_(max_norm)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self._clip_to(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip_to(float("inf")) if grad_norm is None else grad_norm

    # Saving

    def _note_trainable(self) -> None:
        if self.model is not None and getattr(self.model, "peft_config", None):
            self._trained.update(name for name, param in self.model.named_parameters() if param.requires_grad)

    def _live_state(self) -> dict[str, Any]:
        assert self.model is not None
        self._note_trainable()
        state = {
            "model": _what_training_changes(self.model, self._trained),
            "optimizer": self._optimizer(),
            "scheduler": self.lr_scheduler,
        }
        return state if self.accelerator.scaler is None else {**state, "scaler": self.accelerator.scaler}

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        refuse_mid_step()  # before the model's files are written
        run = Path(self._get_output_dir(trial))
        folder = run / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        best = run / f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
        if best == folder or (best / TRAINER_STATE_NAME).exists():
            self.state.best_model_checkpoint = str(best)
        # A full disk on rank 0 must raise on all ranks, or the others would wait in `save`.
        everyone().together("Trainer (writing the model's files)", lambda: self._write_stock_files(folder))
        if not self.args.save_only_model:
            extras = {
                "step": self.state.global_step,
                "batch_size": self.get_total_train_batch_size(self.args),
                "trained": sorted(self._trained),
                "random": _random_state(self.args.device),
            }
            save(folder, self._live_state() | extras | _for_export(self.model), policy=self._policy)
        everyone().together("Trainer (removing old checkpoints)", lambda: self._conclude(folder))

    def _write_stock_files(self, folder: Path) -> None:
        if self.args.should_save:
            self._folders.begin(folder)
            # An earlier run's state would pass for that of these weights.
            if self.args.save_only_model and not history.remove(folder):
                raise CheckpointError(
                    f"Trainer: another process may be saving to {folder}; if none is, remove that folder"
                )
        self.save_model(str(folder), _internal_call=True)
        if not self.args.should_save:
            return
        states: dict[str, list[Any]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks = {  # type: ignore[assignment]
            name: each if len(each) > 1 else each[0] for name, each in states.items()
        }
        # The folder may hold a committed checkpoint, which a half-written file would spoil.
        staged = folder / f"{TRAINER_STATE_NAME}.tmp"
        self.state.save_to_json(str(staged))
        for path in folder.rglob("*"):
            if path.is_file():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
        staged.replace(folder / TRAINER_STATE_NAME)

    def _conclude(self, folder: Path) -> None:
        if self.args.should_save:
            self._folders.finish(folder, self.args.save_only_model)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        self._rotate(folder.parent, spare_newest=True)

    def _rotate(self, run: Path, spare_newest: bool) -> None:
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        if self.args.should_save and limit is not None and limit > 0:
            self._folders.rotate(run, limit, best, self.args.save_only_model, spare_newest)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        """With a limit of 1, transformers ends by removing every `checkpoint-*` but the best, whoever's."""
        if self.args.save_total_limit != 1 or self.state.best_model_checkpoint is None:
            return super()._finalize_training(trial, *args, **kwargs)
        self.args.save_total_limit = None
        try:
            output = super()._finalize_training(trial, *args, **kwargs)
        finally:
            self.args.save_total_limit = 1
        self._rotate(Path(self._get_output_dir(trial)), spare_newest=False)
        return output

    # Resuming

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`resume_from_checkpoint=True` takes the checkpoint in `output_dir` that was committed last."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = history.newest_in(folder_at(str(self.args.output_dir)), TRAINER_FOLDER)
            if resume_from_checkpoint is None:
                raise CheckpointError(
                    f"Trainer: {self.args.output_dir} has no complete tightfit checkpoint to resume from, "
                    "nor one of transformers.Trainer; to start afresh in that case, pass "
                    "resume_from_checkpoint=tightfit.latest(output_dir)"
                )
        if resume_from_checkpoint:
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
            require_resumable(Path(resume_from_checkpoint))
        self._resumed_random = None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._sharding.end()
            if self.accelerator.num_processes > 1:  # with the mark, a stock Trainer would add no DDP
                vars(self.model).pop(_PREPARED, None)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Our weights are loaded later, with the optimizer, so that a mismatch in either changes neither."""
        if not is_ours(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not is_ours(checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)
        self._trained.update(load(checkpoint, {"trained": None})["trained"])
        state = load(checkpoint, {**self._live_state(), "random": None})
        self._resumed_random = state["random"]
        batch_size = self.get_total_train_batch_size(self.args)
        if batch_size != state["batch_size"] and not self.args.ignore_data_skip:
            warnings.warn(
                f"Trainer: {checkpoint} was saved with {state['batch_size']} samples a step, and this run "
                f"has {batch_size}. The place in the data is counted in steps, so samples will be skipped or "
                "repeated; change the batch size or gradient_accumulation_steps to keep the total",
                stacklevel=2,
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumed_random is None:
            return super()._load_rng_state(checkpoint)
        _set_random_state(self._resumed_random, self.args.device)


def _what_training_changes(model: nn.Module, trained: set[str]) -> nn.Module | dict[str, Tensor]:
    """All of a model, but of one with PEFT adapters not the frozen weights, which are nearly all of it."""
    if not getattr(model, "peft_config", None):
        return model
    persistent = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return {name: param for name, param in model.named_parameters() if name in trained} | buffers


def _for_export(model: Any) -> dict[str, Any]:
    """Of a PEFT model, a dict of weights is saved, which would not say what its adapters are."""
    if not getattr(model, "peft_config", None):
        return {}
    facts = facts_about(unwrapped(model), unwrapped(model).state_dict(), "model")
    return {ABOUT: {"model": facts}} if "peft" in facts else {}


def _random_state(device: torch.device) -> dict[str, Any]:
    own = {each.type: state for each, state in draws.random_state(device).items()}
    return {"python": random.getstate(), "numpy": np.random.get_state(), **own}


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    draws.set_random_state({each: state[each.type] for each in (HOST, device) if each.type in state})
