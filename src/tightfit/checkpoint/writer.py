"""Write every rank's files and commit them, or leave the folder's checkpoint as it was."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress

from tightfit.checkpoint import claims, commit, neighbours
from tightfit.checkpoint.datafile import Source, write_data_file
from tightfit.checkpoint.errors import failing_as
from tightfit.checkpoint.folders import Folder
from tightfit.checkpoint.manifest import DataFile, Manifest
from tightfit.checkpoint.pieces import Piece
from tightfit.checkpoint.team import RankGroup

_FILES_AT_ONCE = 2


def write_checkpoint(
    team: RankGroup,
    folder: Folder,
    files: Sequence[Sequence[Piece]],
    source: Source,
    manifest_of: Callable[[str, list[DataFile]], Manifest],
) -> None:
    """Write this rank's `files`. Rank 0 calls `manifest_of` with the save's id and all ranks' files."""
    publishing = False
    claim: claims.Claim
    stopped = threading.Event()

    def prepare(_: list[None]) -> list[str]:
        nonlocal claim
        with failing_as(f"cannot write to {folder}"):
            claim = lock.enter_context(claims.saving(folder))
            commit.clear_debris(folder, claim.sizes)
        neighbours.observe_commits_beside(folder)
        return [commit.new_id()] * team.size

    def until_stopped(piece: Piece) -> Iterator[memoryview]:
        for view in source(piece):
            if stopped.is_set():
                raise CancelledError
            yield view

    def write_one(number: int) -> DataFile:
        name = commit.data_file_name(save_id, team.rank, number)
        return write_data_file(folder, name, files[number], until_stopped)

    def write_all() -> list[DataFile]:
        if team.rank:
            # If it does not see rank 0's folder, the commit says so, which a failed write could not.
            with failing_as(f"cannot write to {folder}"):
                folder.make()
        with ThreadPoolExecutor(_FILES_AT_ONCE, "tightfit-write") as pool:
            try:
                return list(pool.map(write_one, range(len(files))))
            finally:
                stopped.set()  # after Ctrl-C or a failure, the pool must not finish a file of gigabytes

    def conclude(written: list[list[DataFile]]) -> list[None]:
        nonlocal publishing
        manifest = manifest_of(save_id, [file for of_rank in written for file in of_rank])
        data = commit.stage(folder, manifest, claim)
        publishing = True
        commit.publish(folder, manifest, data, claim)
        # Before any rank returns: it may go straight on to prune this folder.
        lock.close()
        return [None] * team.size

    with ExitStack() as lock:
        save_id = team.agree("save (preparing the folder)", lambda: None, prepare)
        try:
            team.agree("save (writing)", write_all, conclude)
        except BaseException:
            # A rename that reported failure may still have happened, and then these are the checkpoint.
            if team.rank == 0 and not publishing:
                # The first error is the one to report, and the next save clears what stays.
                with suppress(Exception):
                    commit.abandon(folder, save_id)
            raise
