"""Stand-ins, in memory, for stores whose clients differ from what a file system would do."""

import uuid

import fsspec
import pytest
import torch
from checkpoint.support import MANIFEST
from fsspec.implementations.memory import MemoryFileSystem

import tightfit
from tightfit import CheckpointError
from tightfit.checkpoint import history, remote
from tightfit.cli.__main__ import main


class Store(MemoryFileSystem):
    protocol = "standin"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("standin://"))


class GlobbingMove(Store):
    """gcsfs has a `mv` of its own, which takes its source for a pattern."""

    def mv(self, path1, path2):
        for path in self.expand_path(path1):
            self.cp_file(path, path2)
            self.rm_file(path)


class LateCopy(Store):
    """adlfs only starts a copy. Azure empties the target at once, and fails if the source goes."""

    def cp_file(self, path1, path2):
        self.pipe_file(path2, b"")


class LateMove(Store):
    def mv(self, path1, path2):
        """It has yet to happen."""


class RecursiveRemoval(Store):
    """Arrow's file systems, HDFS among them, remove a folder with all that is in it."""

    def rmdir(self, path):
        self.rm(self.find(path))


@pytest.fixture
def url_in():
    def url(kind, name="run"):
        fsspec.register_implementation("standin", kind, clobber=True)
        return f"standin://{uuid.uuid4().hex}/{name}"

    return url


@pytest.mark.parametrize("name", ["run", "run[lr=0.1]"])
@pytest.mark.parametrize("kind", [GlobbingMove, LateCopy])
def test_saving_over_and_exporting(url_in, kind, name):
    url = url_in(kind, name)
    for step in (1, 2):
        tightfit.save(url, {"model": {"x": torch.full((3,), step)}})
        assert tightfit.load(url)["model"]["x"].tolist() == [step] * 3
    assert len(kind().ls(url)) == 2
    assert main(["checkpoint", "export", url, f"{url}/out"]) == 0
    assert kind().cat_file(f"{url}/out/model.safetensors").endswith(torch.full((3,), 2).numpy().tobytes())


def test_the_old_files_stay_until_the_store_shows_the_new_manifest(url_in, monkeypatch):
    url = url_in(Store)
    tightfit.save(url, {"x": torch.ones(1)})
    url_in(LateMove)
    monkeypatch.setattr(remote, "_PAUSES_SECONDS", (0,))
    with pytest.raises(CheckpointError, match=f"cannot commit .*{MANIFEST}"):
        tightfit.save(url, {"x": torch.zeros(1)})
    assert tightfit.load(url)["x"] == 1


def test_a_cache_in_the_url_never_serves_an_old_manifest(url_in):
    url = f"simplecache::{url_in(Store)}"
    for step in (1, 2):
        tightfit.save(url, {"x": torch.tensor(step)})
        assert tightfit.load(url)["x"] == step


def test_only_an_empty_folder_is_removed(url_in):
    url = url_in(RecursiveRemoval)
    tightfit.save(url, {"x": torch.ones(1)})
    Store().pipe_file(f"{url}/notes", b"theirs")
    history.remove(url)
    assert Store().cat_file(f"{url}/notes") == b"theirs"


def test_a_disk_behind_a_url_commits_by_renaming_whatever_its_name(tmp_path):
    assert remote.RemoteFolder(f"simplecache::file://{tmp_path}/run[1]").can_rename
