"""The host's limits, read from a made-up tree of control groups."""

import psutil
import pytest
import torch

from tightfit.device import host

MiB = 1 << 20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def make(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_MOUNT", tmp_path)
    return make


def version_2(folder, limit, used, cached=0):
    stat = f"anon 1\ninactive_file {cached}\nactive_file {cached}"
    return {f"{folder}memory.max": limit, f"{folder}memory.current": used, f"{folder}memory.stat": stat}


def test_the_tightest_group_around_the_process_counts_and_cached_files_are_free(cgroups):
    files = version_2("job/", 100 * MiB, 70 * MiB, 10 * MiB) | version_2("job/step/", "max", MiB)
    cgroups("0::/job/step/task", files | version_2("job/step/task/", 90 * MiB, MiB))
    assert (host.total_bytes(), host.available_bytes()) == (90 * MiB, 50 * MiB)


def test_a_container_finds_its_group_at_the_root(cgroups):
    cgroups("0::/docker/1234", version_2("", 64 * MiB, 65 * MiB))
    assert (host.total_bytes(), host.available_bytes()) == (64 * MiB, 0)


def test_version_1(cgroups):
    files = {"limit_in_bytes": 80 * MiB, "usage_in_bytes": 30 * MiB, "stat": f"total_inactive_file {MiB}"}
    cgroups("3:cpu,cpuacct:/a\n4:memory:/a\n0::/", {f"memory/a/memory.{k}": v for k, v in files.items()})
    assert (host.total_bytes(), host.available_bytes()) == (80 * MiB, 51 * MiB)


def test_without_groups_it_is_the_machines_memory(cgroups):
    assert host.total_bytes() == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("name", "value", "ranks"),
    [
        ("LOCAL_WORLD_SIZE", "8", 8),
        ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3", 4),
        ("SLURM_STEP_TASKS_PER_NODE", "2,4", 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2", 2),
        ("LOCAL_WORLD_SIZE", "", 1),
    ],
)
def test_launchers_tell_how_many_ranks_share_the_host(name, value, ranks, monkeypatch):
    monkeypatch.setenv(name, value)
    assert host.local_ranks() == ranks


def test_a_launcher_of_one_task_does_not_hide_the_ranks_that_it_spawned(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "1")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 16)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    assert host.local_ranks() == 8
