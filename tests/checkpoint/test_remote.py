"""fsspec URLs, and a real S3-protocol server that these tests start on loopback."""

import os
import uuid
from unittest import mock

import fsspec
import pytest
import torch
from checkpoint.support import MANIFEST, assert_same, random_tensor
from ranks import shared

import tightfit
from tightfit import CheckpointError
from tightfit.checkpoint import history
from tightfit.cli.__main__ import main

STATE = {"x": random_tensor((30, 7), torch.float32), "y": torch.tensor(1), "step": 1}


def only_this_server(endpoint):
    """Replace every AWS setting of this process, so that no client can find another host or account."""
    others = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    ours = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    return mock.patch.dict(os.environ, others | ours, clear=True)


@pytest.fixture(scope="module")
def endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    with only_this_server(url), mock.patch.dict(fsspec.config.conf, clear=True):
        yield url
    server.stop()


@pytest.fixture
def bucket(endpoint):
    name = uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["memory", "s3"])
def parent(request):
    return request.getfixturevalue("bucket") if request.param == "s3" else f"memory://{uuid.uuid4().hex}"


def listing(url):
    fs, path = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    return fs, sorted(fs.find(path))


@pytest.mark.parametrize("name", ["run", "run [lr=1e-3]*"])
def test_saving_over_and_loading(parent, name):
    url = f"{parent}/{name}"
    tightfit.save(url, {"x": torch.zeros(3)})
    fs, _ = listing(url)
    fs.pipe_file(f"{url}/notes.txt", b"theirs")
    tightfit.save(f"{url}/", STATE, policy=tightfit.MaxShardSize(500), background=True).wait()
    assert_same(tightfit.load(url), STATE)
    assert len(listing(url)[1]) == 2 + 1 + 1
    assert fs.cat_file(f"{url}/notes.txt") == b"theirs"


def test_latest_and_prune(parent):
    assert tightfit.latest(f"{parent}/run") is None
    for name in "cab":
        tightfit.save(f"{parent}/run/{name}", STATE)
    assert tightfit.latest(f"{parent}/run") == f"{parent}/run/b"
    tightfit.prune(f"{parent}/run", keep=2)
    assert {path.split("/")[-2] for path in listing(parent)[1]} == {"a", "b"}


def test_damage_is_named(parent):
    tightfit.save(f"{parent}/run", STATE)
    fs, paths = listing(parent)
    assert len(paths) == 2
    for path in paths:
        data = fs.cat_file(path)
        for damaged in (data[:-2] + bytes([data[-2] ^ 1]) + data[-1:], data[:-1], b"", None):
            fs.rm_file(path) if damaged is None else fs.pipe_file(path, damaged)
            with pytest.raises(CheckpointError, match=path.split("/")[-1]):
                tightfit.load(f"{parent}/run")
        fs.pipe_file(path, data)


def test_a_failed_upload_keeps_the_old_checkpoint(bucket, monkeypatch):
    import s3fs

    tightfit.save(f"{bucket}/run", STATE)
    before = listing(bucket)[1]

    def write(file, data, real=s3fs.S3File.write):
        if len(data) == 4000:
            raise ConnectionError("the link is down")
        return real(file, data)

    monkeypatch.setattr(s3fs.S3File, "write", write)
    with pytest.raises(CheckpointError, match="the link is down"):
        tightfit.save(f"{bucket}/run", {"x": torch.zeros(1000)})
    assert listing(bucket)[1] == before
    assert_same(tightfit.load(f"{bucket}/run"), STATE)


def test_a_mistyped_bucket_is_neither_created_nor_taken_for_an_empty_one(endpoint):
    for call in (lambda url: tightfit.save(url, STATE), tightfit.latest):
        with pytest.raises(CheckpointError, match="no-such-bucket does not exist"):
            call("s3://no-such-bucket/run")
    assert not fsspec.filesystem("s3").exists("no-such-bucket")


def test_credentials_for_one_prefix(bucket, monkeypatch):
    import s3fs

    async def call(fs, method, *args, real=s3fs.S3FileSystem._call_s3, **given):
        if not given.get("Key", given.get("Prefix", "")).startswith("team/"):
            raise PermissionError("Access Denied")
        return await real(fs, method, *args, **given)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call)
    assert tightfit.latest(f"{bucket}/team") is None
    for name in "ba":
        tightfit.save(f"{bucket}/team/{name}", STATE)
    tightfit.prune(f"{bucket}/team", keep=1)
    assert_same(tightfit.load(tightfit.latest(f"{bucket}/team")), STATE)
    assert {path.split("/")[-2] for path in listing(f"{bucket}/team/a")[1]} == {"a"}
    with pytest.raises(CheckpointError, match="Access Denied"):
        tightfit.latest(f"{bucket}/others")


def test_a_bucket_is_never_removed_with_the_checkpoint_at_its_root(bucket):
    tightfit.save(bucket, STATE)
    history.remove(bucket)
    assert listing(bucket)[1] == []
    assert fsspec.filesystem("s3").exists(bucket)


def large():
    return {"x": random_tensor((5000, 1000), torch.float32)}  # each rank's file is a multipart upload


def save_and_load(endpoint, url):
    into = {"x": torch.zeros(5000, 1000)}
    with only_this_server(endpoint), mock.patch.dict(fsspec.config.conf, clear=True):
        tightfit.save(url, large())
        tightfit.load(url, into)
    assert_same(into, large())


def test_two_ranks_and_the_command_line(endpoint, bucket, tmp_path):
    shared(2).run(save_and_load, endpoint, f"{bucket}/run")
    assert [path.endswith(MANIFEST) for path in listing(bucket)[1]] == [False, False, True]
    assert main(["checkpoint", "reshard", f"{bucket}/run", str(tmp_path)]) == 0
    assert_same(tightfit.load(tmp_path), large())
