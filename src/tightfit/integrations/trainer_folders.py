"""The `checkpoint-N` folders of a Hugging Face run: whose they are, and which may go."""

import itertools
import os
import shutil
import warnings
from pathlib import Path

from tightfit.checkpoint import foreign, history
from tightfit.checkpoint.errors import CheckpointError
from tightfit.checkpoint.folders import folder_at
from tightfit.checkpoint.manifest import MANIFEST
from tightfit.checkpoint.neighbours import entries_in


def is_ours(folder: str | Path) -> bool:
    names = folder_at(folder).sizes()
    return MANIFEST in names and not foreign.is_stock_trainers(names)


def require_resumable(folder: Path) -> None:
    """The stock Trainer would go on with a fresh optimizer."""
    if not folder.is_dir():
        raise CheckpointError(f"Trainer: cannot resume from {folder}, which is not a folder")
    needed = [foreign.STATE] if is_ours(folder) else foreign.TO_RESUME
    if missing := [name for name in needed if not (folder / name).exists()]:
        manifest = [] if is_ours(folder) else [MANIFEST]
        raise CheckpointError(
            f"Trainer: cannot resume from {folder}, which has no {' or '.join(manifest + missing)}: its save "
            "did not finish, or had save_only_model; resume_from_checkpoint=True takes the last complete one"
        )


class RunFolders:
    """Makes and removes one Trainer's folders. Only the rank that writes the model's files may use it."""

    def __init__(self) -> None:
        # A save of the model alone looks like the stock Trainer's, so only its writer can tell. Oldest first.
        self._model_only: list[Path] = []

    def begin(self, folder: Path) -> None:
        if folder in self._model_only:
            self._model_only.remove(folder)
        elif folder.is_dir() and foreign.is_stock_trainers(folder_at(folder).sizes()):
            # transformers takes every name that starts with "checkpoint-" for its own.
            names = (f"replaced{number or ''}-{folder.name}" for number in itertools.count())
            aside = next(
                folder.with_name(name) for name in names if not os.path.lexists(folder.with_name(name))
            )
            folder.rename(aside)
            warnings.warn(f"Trainer: {folder} was not tightfit's, and is now {aside}", stacklevel=2)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / foreign.UNFINISHED).touch()

    def finish(self, folder: Path, model_only: bool) -> None:
        (folder / foreign.UNFINISHED).unlink(missing_ok=True)
        if model_only:
            self._model_only.append(folder)

    def rotate(self, run: Path, limit: int, best: str | None, model_only: bool, spare_newest: bool) -> None:
        """Leave `limit` folders, the best among them. A damaged one never pushes out a whole one."""
        best = best and os.path.realpath(best)
        if model_only:  # and none of these pushes out a checkpoint that can be resumed
            mine = [
                folder for folder in reversed(self._model_only) if folder.parent == run and folder.is_dir()
            ]
            others = [folder for folder in mine if os.path.realpath(folder) != best]
            keep = limit - (len(mine) - len(others))
            for folder in others[max(keep, spare_newest and others[:1] == mine[:1]) :]:
                self._model_only.remove(folder)
                shutil.rmtree(folder)
            return
        entries = [
            entry
            for entry in entries_in(folder_at(run))
            if foreign.TRAINER_FOLDER.fullmatch(entry.folder.name)
            and entry.committed_ns is not None
            and not foreign.is_stock_trainers(entry.sizes)
        ]
        rest = [entry for entry in entries if entry.folder.identity != best]
        keep = limit - sum(entry not in rest and not history.fault_of(entry) for entry in entries)
        for entry in history.beyond(max(keep, spare_newest and rest[:1] == entries[:1]), rest):
            if history.remove_if_unchanged(entry) and os.path.isdir(entry.folder.location):
                shutil.rmtree(entry.folder.location)
