"""Have Lightning's `ckpt_path="last"` and `"hpc"` choose among committed checkpoints only.

Lightning takes whatever has the right name, and goes by file times. A tightfit checkpoint is a folder,
which has its name and a new time as soon as a save begins.
"""

import os
import re
import warnings
from collections.abc import Iterable
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn

from tightfit.checkpoint.errors import CheckpointError
from tightfit.checkpoint.folders import folder_at
from tightfit.checkpoint.neighbours import has_our_files, look_at

_REQUEUED = re.compile(r"hpc_ckpt_([0-9]+)\.ckpt")


class CommittedOnly(_CheckpointConnector):
    """Lightning's checkpoint connector, changed so that it never resumes from an unfinished save."""

    trainer: Any

    @property
    def _hpc_resume_path(self) -> str | None:
        root = folder_at(self.trainer.default_root_dir)
        names = [*root.sizes(), *(child.name for child in root.children())]
        numbers = {int(match[1]): name for name in names if (match := _REQUEUED.fullmatch(name))}
        paths = (str(root.child(numbers[number])) for number in sorted(numbers, reverse=True))
        return next((path for path in paths if _saved_ns(path) is not None), None)

    def _parse_ckpt_path(self, state_fn: TrainerFn, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        # With this callback, Lightning takes no path to mean "last", unless Slurm has requeued the job.
        implied = (
            ckpt_path is None
            and state_fn == TrainerFn.FITTING
            and any(isinstance(callback, OnExceptionCheckpoint) for callback in self.trainer.callbacks)
            and not (SLURMEnvironment.detect() and self._hpc_resume_path)
        )
        if ckpt_path != "last" and not implied:
            return super()._parse_ckpt_path(state_fn, ckpt_path, *args, **kwargs)
        times = {path: time for path in self._last_paths() if (time := _saved_ns(path)) is not None}
        if not times:
            warnings.warn(
                'TightfitStrategy: there is no last checkpoint available for ckpt_path="last", so none is '
                "loaded; ModelCheckpoint(save_last=True) writes one",
                stacklevel=2,
            )
        return max(times, key=times.__getitem__, default=None)

    def _last_paths(self) -> Iterable[str]:
        for callback in self.trainer.callbacks:
            if isinstance(callback, OnExceptionCheckpoint):
                yield callback.ckpt_path
            elif isinstance(callback, ModelCheckpoint):
                for path in sorted(callback._find_last_checkpoints(self.trainer)):
                    # It leaves out a URL's protocol.
                    is_url = "://" in str(callback.dirpath)
                    yield os.path.join(str(callback.dirpath), os.path.basename(path)) if is_url else path


def is_file(path: str | os.PathLike[str]) -> bool:
    """Then it is a checkpoint of another strategy."""
    filesystem, name = url_to_fs(str(path))
    return filesystem.isfile(name)


def _saved_ns(path: str) -> int | None:
    """Return when the checkpoint at `path` was saved, or None if there is certainly none."""
    if is_file(path):
        filesystem, name = url_to_fs(path)
        return int(filesystem.modified(name).timestamp() * 1e9)
    entry = look_at(folder_at(path))
    if entry.failure:
        raise CheckpointError(f"TightfitStrategy: cannot tell whether to resume from {path}: {entry.failure}")
    if not has_our_files(entry.sizes) and (entry.sizes or entry.folder.children()):
        raise CheckpointError(
            f"TightfitStrategy: cannot resume from {path}, a folder that another strategy wrote; convert it "
            "to a single file, or move it elsewhere to start afresh"
        )
    return entry.committed_ns
