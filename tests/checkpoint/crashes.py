"""Kill overwriting saves at random moments, or run them out of disk, and judge what they leave.

    python tests/checkpoint/crashes.py kill --trials 200
    unshare --map-root-user --mount python tests/checkpoint/crashes.py full-disk --trials 200

Each trial forks fresh ranks, which save one version after another to the same folder. The run stops at
the first trial that breaks a promise, and otherwise prints a tally for each number of ranks.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from support import assert_same, strays

import tightfit

THEIRS = "notes.safetensors"
STATE_BYTES = 2 << 20
FORK = multiprocessing.get_context("fork")


def state_of(version):
    count = STATE_BYTES // 8 // 4
    tensors = {f"w{n}": torch.arange(count, dtype=torch.int32) + 10 * version + n for n in range(8)}
    return {"version": version, **tensors}


def save_versions(rank, ranks, store, folder, versions, options, connection):
    if ranks > 1:
        timeout = timedelta(seconds=60)
        dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
        tightfit.load(folder, {"version": 0})  # the ranks meet now, so that every kill lands in a save
    connection.send("ready")
    for version in versions:
        try:
            tightfit.save(folder, state_of(version), **options).wait()
        except tightfit.CheckpointError as error:
            connection.send(str(error))
            return
        connection.send(version)


class Job:
    def __init__(self, ranks, folder, versions, scratch):
        options = {
            "policy": random.choice([None, tightfit.MaxShardSize(300_000)]),
            "background": random.random() < 0.5,
        }
        store = scratch / f"store-{random.getrandbits(64)}"
        self.processes, self._connections = [], []
        for rank in range(ranks):
            ours, theirs = FORK.Pipe(duplex=False)
            arguments = rank, ranks, store, folder, versions, options, theirs
            self.processes.append(FORK.Process(target=save_versions, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self._connections.append(ours)
        assert [connection.recv() for connection in self._connections] == ["ready"] * ranks

    def next_report(self):
        return self._connections[0].recv()

    def reports(self):
        """Wait for every rank to end, and return the rest of what each said."""
        said = []
        for process, connection in zip(self.processes, self._connections, strict=True):
            process.join(90)
            assert process.exitcode in (0, -9), f"a rank hung or crashed: {process.exitcode}"
            said.append([])
            with suppress(EOFError):
                while True:
                    said[-1].append(connection.recv())
        return said


def whole_version(folder):
    loaded = tightfit.load(folder)
    assert_same(loaded, state_of(loaded["version"]))
    return loaded["version"]


def kill(ranks, folder, scratch):
    job = Job(ranks, folder, range(1, 10**6), scratch)
    start = time.perf_counter()
    assert job.next_report() == 1
    time.sleep(random.uniform(0, 2 * (time.perf_counter() - start)))
    victims = random.sample(range(ranks), random.randint(1, ranks))
    for rank in victims:
        job.processes[rank].kill()
    reports = job.reports()
    for rank in set(range(ranks)) - set(victims):
        assert isinstance(reports[rank][-1], str), "a surviving rank must get a CheckpointError"
    acknowledged = max([1, *(report for said in reports for report in said if isinstance(report, int))])
    version = whole_version(folder)
    assert version in (acknowledged, acknowledged + 1), (version, reports)
    return "old" if version == acknowledged else "new"


def full_disk(ranks, folder, scratch):
    # Half of the trials run out among the data, and half close to the end, where the manifest is written.
    low, high = random.choice([(0, STATE_BYTES), (STATE_BYTES, STATE_BYTES + 40_000)])
    ballast = folder.parent / "ballast"
    ballast.write_bytes(bytes(shutil.disk_usage(folder).free - random.randrange(low, high)))
    reports = Job(ranks, folder, [1], scratch).reports()
    ballast.unlink()
    assert all(said == reports[0] for said in reports), reports
    if reports[0] == [1]:
        assert whole_version(folder) == 1
        return "new"
    assert "No space left on device" in reports[0][0], reports
    assert whole_version(folder) == 0
    return "old, full at the manifest" if "manifest" in reports[0][0] else "old, full in the data"


def run(trial, ranks, trials, folder, scratch):
    tally = Counter()
    for _ in range(trials):
        tightfit.save(folder, state_of(0))
        (folder / THEIRS).write_text("not tightfit's")
        outcome = trial(ranks, folder, scratch)
        tally[outcome + (", with debris" if strays(folder) != {THEIRS} else "")] += 1
        tightfit.save(folder, state_of(-1))
        assert strays(folder) == {THEIRS}
        assert (folder / THEIRS).read_text() == "not tightfit's"
        assert whole_version(folder) == -1
    print(json.dumps({"ranks": ranks, **dict(sorted(tally.items()))}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fault", choices=["kill", "full-disk"])
    parser.add_argument("--trials", type=int, default=200, help="for each of 1 and 2 ranks")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random.seed(options.seed)
    torch.set_num_threads(1)  # a forked child cannot use its parent's thread pool
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        disk = scratch / "disk"
        disk.mkdir()
        if options.fault == "full-disk":
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", f"size={3 * STATE_BYTES}", "tmpfs", disk], check=True
            )
        try:
            for ranks in (1, 2):
                run(
                    kill if options.fault == "kill" else full_disk,
                    ranks,
                    options.trials,
                    disk / "run",
                    scratch,
                )
        finally:
            if options.fault == "full-disk":
                subprocess.run(["umount", "--lazy", disk], check=True)


if __name__ == "__main__":
    main()
