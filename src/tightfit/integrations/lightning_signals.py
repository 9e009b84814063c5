"""Hold back signal handlers during Lightning's `fit`, and run them on all ranks after the same step.

Lightning's handler for Slurm's requeue saves a checkpoint, and its handler for SIGTERM communicates. Run
wherever the signal finds each rank, they would save half a step, or mix into the step's own collectives.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import TrainerFn

# What schedulers send ahead of stopping a job. Timers and the data loader's SIGCHLD must not wait.
_NOTICES = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU)


class HeldSignals(_SignalConnector):
    """Lightning's signal connector, changed so that all ranks run a handler after the same step."""

    trainer: Any  # it gets `callbacks` from another connector, so mypy does not know of them

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._arrived: set[int] = set()
        self._pid = 0
        self._delivery: FrameType | None = None  # the frame that `deliver` is passing to a handler

    def register_signal_handlers(self) -> None:
        super().register_signal_handlers()
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._pid = os.getpid()
            self.trainer.callbacks.append(_StepEnds(self))
            self.hold()

    def teardown(self) -> None:
        super().teardown()  # which restores the handlers of before the run
        callbacks = self.trainer.callbacks
        callbacks[:] = [callback for callback in callbacks if not isinstance(callback, _StepEnds)]
        self._arrived.clear()

    def _signals(self) -> list[int]:
        requeue = getattr(self.trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
        # Ctrl-C raises in the middle of the step, and these callbacks then save.
        saves = any(
            isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)
            for callback in self.trainer.callbacks
        )
        return [*_NOTICES, *([requeue] if requeue else []), *([signal.SIGINT] if saves else [])]

    def hold(self) -> None:
        """Stand in for the handlers that are installed now, whoever's they are."""
        if threading.current_thread() is threading.main_thread():
            for number in self._signals():
                handler = signal.getsignal(number)
                if callable(handler) and getattr(handler, "func", None) != self._note:
                    signal.signal(number, partial(self._note, handler))

    def _note(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        # A newer handler may pass the call on to the stand-in that it replaced.
        is_due = frame is not None and frame is self._delivery
        is_impatient = number == signal.SIGINT and number in self._arrived
        if is_due or is_impatient or os.getpid() != self._pid:  # a forked worker has no steps to wait for
            handler(number, frame)
        else:
            self._arrived.add(number)

    def deliver(self, leaving: bool = False) -> bool:
        """Run the handler of each signal that has reached any rank. All ranks must call this.

        If any rank is `leaving` the loop that calls this, the signals wait and the result is False.
        """
        flags = [leaving, *(number in self._arrived for number in range(1, signal.NSIG))]
        if self.trainer.world_size > 1:
            mine = torch.tensor(flags, dtype=torch.int32, device=self.trainer.strategy.root_device)
            flags = self.trainer.strategy.reduce(mine, reduce_op="sum").tolist()
        if flags[0]:
            return False
        for number in (number for number, flag in enumerate(flags) if flag):
            self._delivery = sys._getframe(1)
            try:
                if callable(handler := signal.getsignal(number)):
                    handler(number, self._delivery)
            finally:
                self._delivery = None
                # Only now: the signal may have reached this rank later than the one that reported it.
                self._arrived.discard(number)
        return True


class _StepEnds(Callback):
    """The points at which `ModelCheckpoint` may save too, and from which Lightning can resume."""

    def __init__(self, signals: HeldSignals) -> None:
        self._signals = signals
        self._is_accumulating = False
        self._all_validate = False

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._signals.hold()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Gradients are not saved, so a checkpoint would lose the batches since the last step.
        self._is_accumulating = trainer.fit_loop._should_accumulate()
        if not self._is_accumulating:
            self._signals.deliver()

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        """A validation may outlast the notice, so the ranks deliver until one runs out of batches."""
        owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]
        # A rank with no batch calls no hook. By the clock, the ranks may even validate after different steps.
        may_be_apart = trainer._val_check_time_interval is not None or any(
            owner.allow_zero_length_dataloader_with_multiple_devices for owner in owners
        )
        self._all_validate = not (trainer.sanity_checking or self._is_accumulating or may_be_apart)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._all_validate:
            # After SIGTERM, Lightning stops a rank only if it has more batches, so the last one must wait.
            is_last = trainer.fit_loop.epoch_loop.val_loop.batch_progress.is_last_batch
            self._all_validate = self._signals.deliver(leaving=is_last)

    def on_validation_epoch_end(self, *_: Any) -> None:
        if self._all_validate:  # the loader ended before its length said
            self._all_validate = self._signals.deliver(leaving=True)

    def on_train_end(self, *_: Any) -> None:
        self._signals.deliver()
