"""Saves and prunes that overlap in one folder, with and without locks.

Threads stand in for processes: a claim, like `flock`, does not care which process holds it.
"""

import errno
import fcntl
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
from checkpoint.support import MANIFEST

import tightfit
from tightfit import CheckpointError
from tightfit.checkpoint import claims, commit, history
from tightfit.checkpoint.folders import LocalFolder, RemoteFolder, folder_at

SAVING, REMOVING = (claims._new_name(purpose) for purpose in ("saving", "removing"))


@pytest.fixture(params=["local", "nfs", "no locks", "object store"])
def store(request, monkeypatch):
    def flock(descriptor, operation, real=fcntl.flock):
        if request.param == "no locks":
            raise OSError(errno.ENOSYS, "Function not implemented")
        # flock(2): on NFS, an exclusive lock needs a file that is open for writing.
        if operation & fcntl.LOCK_EX and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(descriptor, operation)

    if request.param in ("nfs", "no locks"):
        monkeypatch.setattr(fcntl, "flock", flock)
    return request.param


@pytest.fixture
def parent(store, tmp_path):
    return f"memory:/{tmp_path}" if store == "object store" else str(tmp_path)


def save(parent, name, step):
    tightfit.save(f"{parent}/{name}", {"step": step, "x": torch.full((3,), step)})


def step_in(parent, name):
    return tightfit.load(f"{parent}/{name}")["x"][0].item()


def names_in(parent):
    return sorted(child.name for child in folder_at(parent).children() if child.sizes())


def before_each_operation(patch, action):
    """Call `action(method, arguments)` ahead of this thread's file operations, but not of its own."""
    busy, thread = [], threading.current_thread()

    def watched(real):
        def call(folder, *args):
            if not busy and threading.current_thread() is thread:
                busy.append(True)
                action(real.__name__, args)
                busy.clear()
            return real(folder, *args)

        return call

    for kind in (LocalFolder, RemoteFolder):
        for method in ("sizes", "read", "locked", "hold", "create", "install", "remove", "remove_if_empty"):
            patch.setattr(kind, method, watched(getattr(kind, method)))


@pytest.mark.parametrize("target", ["old", "new"])
def test_a_prune_at_any_point_of_a_save(parent, monkeypatch, target):
    for point in itertools.count():
        run, calls = f"{parent}/{point}", itertools.count()
        save(run, "old", 1)
        save(run, "kept", 2)

        def prune(*_, run=run, calls=calls, point=point):
            if next(calls) == point:
                tightfit.prune(run, keep=1)

        with monkeypatch.context() as patch:
            before_each_operation(patch, prune)
            save(run, target, 3)
        assert step_in(run, target) == 3
        if next(calls) <= point:
            break
    assert point > 5


def test_a_save_at_any_point_of_a_prune(parent, monkeypatch):
    paused = threading.Event()  # the save has ended, or is waiting for the prune
    monkeypatch.setattr(claims, "_POLL_SECONDS", 0.0001)

    def judge(*args, real=claims._remove_if_dead):
        if threading.current_thread() is not threading.main_thread():
            paused.set()
        return real(*args)

    monkeypatch.setattr(claims, "_remove_if_dead", judge)
    for point in itertools.count():
        run, calls, saves = f"{parent}/{point}", itertools.count(), []
        save(run, "old", 1)
        save(run, "kept", 2)

        def start_a_save(*_, run=run, calls=calls, point=point, saves=saves):
            if next(calls) == point:
                paused.clear()
                saves.append(pool.submit(save, run, "old", 3))
                saves[0].add_done_callback(lambda _: paused.set())
                assert paused.wait(60)

        with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
            before_each_operation(patch, start_a_save)
            tightfit.prune(run, keep=1)
        if not saves:
            break
        saves[0].result()
        assert step_in(run, "old") == 3
    assert point > 5


def test_a_slow_save_outlives_a_later_commit_and_its_prune(parent, monkeypatch):
    def stage(*args, real=commit.stage):
        monkeypatch.setattr(commit, "stage", real)
        save(parent, "quick", 2)
        tightfit.prune(parent, keep=1)
        return real(*args)

    monkeypatch.setattr(commit, "stage", stage)
    save(parent, "slow", 1)
    assert step_in(parent, "slow") == 1


def test_of_two_writers_one_is_refused_and_the_other_is_whole(parent, store, monkeypatch):
    def stage(*args, real=commit.stage):
        monkeypatch.setattr(commit, "stage", real)
        if store in ("local", "nfs"):
            with pytest.raises(CheckpointError, match="another process is writing"):
                save(parent, "a", 2)
        else:
            save(parent, "a", 2)
        return real(*args)

    monkeypatch.setattr(commit, "stage", stage)
    if store in ("local", "nfs"):
        save(parent, "a", 1)
        assert step_in(parent, "a") == 1
    else:
        with pytest.raises(CheckpointError, match="another process has taken over"):
            save(parent, "a", 1)
        assert step_in(parent, "a") == 2


def test_a_killed_saves_claim_holds_only_where_nothing_shows_that_it_died(parent, store, monkeypatch):
    save(parent, "killed", 1)
    save(parent, "kept", 2)
    with fsspec.open(f"{parent}/killed/{SAVING}", "wb"):
        folder_at(f"{parent}/killed").remove(MANIFEST)
    tightfit.prune(parent, keep=1)
    assert names_in(parent) == (["kept"] if store in ("local", "nfs") else ["kept", "killed"])
    monkeypatch.setitem(claims._EXPIRY_SECONDS, "saving", 0)
    tightfit.prune(parent, keep=1)
    assert names_in(parent) == ["kept"]


def test_a_save_clears_the_claims_of_killed_processes(parent, monkeypatch):
    save(parent, "a", 1)
    for name in (SAVING, REMOVING):
        fsspec.open(f"{parent}/a/{name}", "wb").open().close()
    monkeypatch.setitem(claims._EXPIRY_SECONDS, "removing", 0)
    save(parent, "a", 2)
    assert len(folder_at(f"{parent}/a").sizes()) == 2


def test_prune_works_on_a_disk_with_no_room_for_a_claim(tmp_path, monkeypatch):
    save(tmp_path, "a", 1)
    save(tmp_path, "b", 2)

    def hold(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(LocalFolder, "hold", hold)
    tightfit.prune(tmp_path, keep=1)
    assert names_in(tmp_path) == ["b"]


@pytest.mark.parametrize("target", ["old", "new"])
def test_a_prune_on_a_machine_that_does_not_see_the_savers_lock(tmp_path, monkeypatch, target):
    """As on NFS with nolock, Lustre with localflock, and FUSE mounts."""
    save(tmp_path, "old", 1)
    save(tmp_path, "kept", 2)

    def clear_debris(*args, real=commit.clear_debris):
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(fcntl, "flock", lambda *_: None)
            elsewhere.setattr(claims, "_machine", lambda: "0" * 8, raising=False)
            tightfit.prune(tmp_path, keep=1)
        real(*args)

    monkeypatch.setattr(commit, "clear_debris", clear_debris)
    save(tmp_path, target, 3)
    assert step_in(tmp_path, target) == 3


def test_another_machines_claim_holds_until_it_is_both_expired_and_unlocked(tmp_path, monkeypatch):
    save(tmp_path, "a", 1)
    save(tmp_path, "b", 2)
    with open(tmp_path / "a" / f"tightfit-{'0' * 16}.saving", "wb") as claim:
        assert not history.remove(tmp_path / "a")
        fcntl.flock(claim, fcntl.LOCK_EX)
        monkeypatch.setitem(claims._EXPIRY_SECONDS, "saving", 0)
        tightfit.prune(tmp_path, keep=1)
        assert names_in(tmp_path) == ["a", "b"]
    tightfit.prune(tmp_path, keep=1)
    assert names_in(tmp_path) == ["b"]


def test_a_rank_spares_its_own_background_save_before_it_sees_the_claim(tmp_path, monkeypatch):
    save(tmp_path, "a", 1)
    save(tmp_path, "b", 2)
    go = threading.Event()
    monkeypatch.setattr(claims, "saving", lambda folder, real=claims.saving: go.wait(60) and real(folder))
    handle = tightfit.save(tmp_path / "a", {}, background=True)
    tightfit.prune(tmp_path, keep=1)
    names = names_in(tmp_path)
    go.set()
    handle.wait()
    assert names == ["a", "b"]
