"""Real processes joined by gloo, which many tests can share.

    with Ranks(2) as ranks:
        results = ranks.run(work, 3)  # calls work(3) on every rank; one result a rank

`work` is any top-level function of a test file. Arguments and results must pickle. `shared(2)` gives
ranks that stay up until pytest exits, so that the cost of importing torch is paid once. A test under
`@on_ranks(2)` runs its whole body on each of those.
"""

import atexit
import importlib.util
import inspect
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from functools import cache, wraps
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist


class RankError(Exception):
    """A rank raised, died or did not answer."""


class Ranks:
    """`count` processes in one default process group, whose collectives give up after `timeout` seconds."""

    def __init__(self, count, *, timeout=60, env=None, backend="gloo"):
        self.processes, self._connections = [], []
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(env or {})}
        for rank in range(count):
            ours, theirs = socket.socketpair()
            with theirs:
                arguments = [theirs.fileno(), rank, count, timeout, backend, self._folder.name]
                command = [sys.executable, __file__, *map(str, arguments)]
                self.processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()], env=env))
            self._connections.append(Connection(ours.detach()))

    def outcomes(self, work, *args, **kwargs):
        """Return each rank's result, or a RankError in its place, and leave the ranks as they are."""
        request = pickle.dumps((inspect.getfile(work), work.__name__, args, kwargs))
        for connection in self._connections:
            connection.send_bytes(request)
        deadline = time.monotonic() + 240
        return [self._answer(rank, deadline) for rank in range(len(self.processes))]

    def run(self, work, *args, **kwargs):
        """Return each rank's result. A failure ends all ranks, whose collectives no longer line up."""
        outcomes = self.outcomes(work, *args, **kwargs)
        failures = [str(outcome) for outcome in outcomes if isinstance(outcome, RankError)]
        if failures:
            self.close()
            raise RankError("\n".join(failures))
        return outcomes

    def _answer(self, rank, deadline):
        connection = self._connections[rank]
        try:
            if not connection.poll(max(0, deadline - time.monotonic())):
                return RankError(f"rank {rank} did not answer")
            succeeded, value = pickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return RankError(f"rank {rank} died with status {self.processes[rank].wait()}")
        return value if succeeded else RankError(f"rank {rank} raised:\n{value}")

    @property
    def alive(self):
        return all(process.poll() is None for process in self.processes)

    def close(self):
        for process, connection in zip(self.processes, self._connections, strict=True):
            process.kill()
            process.wait()
            connection.close()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


_shared = {}


def shared(count):
    """Return the session's ranks of this count, started afresh if a failure ended them."""
    if count not in _shared or not _shared[count].alive:
        _shared[count] = Ranks(count)
        atexit.register(_shared[count].close)
    return _shared[count]


def on_ranks(count):
    """Make a test run on every one of `shared(count)`."""

    def decorate(body):
        @wraps(body)
        def test(**arguments):
            shared(count).run(body, **arguments)

        test.body_on_rank = body
        return test

    return decorate


@cache
def _module_at(path):
    # pytest imports test files under names that another process cannot import.
    spec = importlib.util.spec_from_file_location(f"ranks_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(descriptor, rank, count, timeout, backend, folder):
    connection = Connection(int(descriptor))
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(int(rank))
    dist.init_process_group(
        backend,
        init_method=f"file://{folder}/store",
        rank=int(rank),
        world_size=int(count),
        timeout=timedelta(seconds=float(timeout)),
    )
    while True:
        try:
            path, name, args, kwargs = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            work = getattr(_module_at(path), name)
            answer = pickle.dumps((True, getattr(work, "body_on_rank", work)(*args, **kwargs)))
        except BaseException:  # pytest's own failures are not Exceptions
            answer = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(answer)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
