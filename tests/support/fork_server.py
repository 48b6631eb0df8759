"""Starts Ray's workers as forks of a process that has already imported Ray and torch.

    python -m tests.support.fork_server COMMAND...

Those imports cost a fresh worker seconds. The process that Ray starts hands its arguments,
environment and output to the server (see `fork_site`), and the two end together.

A fork is a real process, and imports ray_syncval itself. Unlike fresh processes, forks share one
hash seed, and compute on one thread whatever CPUs they hold. Set SYNCVAL_TEST_FORK=0 to run on
fresh processes, which is also what happens off Linux and on a Ray before 2.61.
"""

import contextlib
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from importlib import import_module, metadata
from pathlib import Path
from unittest import mock

from packaging.version import Version

PRELOADED = (
    "ray.data",
    "ray.train.torch",
    "ray.tune",
    "pandas",
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
)
# A fork inherits no threads, so no library may start any in the server.
NO_THREADS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


def forks_workers():
    return (
        sys.platform == "linux"
        and os.environ.get("SYNCVAL_TEST_FORK") != "0"
        # Ray 2.55 reads a worker's job id only on import.
        and Version(metadata.version("ray")) >= Version("2.61")
    )


@contextlib.contextmanager
def forked_workers():
    """Every Ray node that this process or its children start in here gets forked workers."""
    if not forks_workers():
        yield
        return
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as directory:
        address = os.path.join(directory, "socket")
        # Workers queue on the socket while the server imports.
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            code = f"from tests.support.fork_server import serve; serve({listener.fileno()})"
            server = subprocess.Popen(
                [sys.executable, "-c", code],
                cwd=here.parents[1],
                env={**os.environ, **NO_THREADS},
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        path = filter(None, [str(here / "fork_site"), os.environ.get("PYTHONPATH")])
        settings = {"PYTHONPATH": os.pathsep.join(path), "SYNCVAL_TEST_FORK_SOCKET": address}
        with server, mock.patch.dict(os.environ, settings):
            try:
                yield
            finally:
                server.kill()


def serve(descriptor):
    """Fork for each connection, until standard input closes. Returns in a fork, once it is done."""
    _die_with_peer(0)
    settings = _preload()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as listener:
        while True:
            connection, _ = listener.accept()
            if os.fork() == 0:
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        worker = json.loads(lines.readline())
    if not _can_replace(worker, settings):
        os._exit(0)
    # Left open, even through the exec in setup_worker.py: the stand-in waits for it to close.
    os.set_inheritable(lifeline := connection.detach(), True)
    _die_with_peer(lifeline)
    os.write(lifeline, b".")
    _become(worker, streams)


def _preload():
    """Import what is slow. Returns the settings that Ray read meanwhile, which no fork rereads."""
    environ = type(os.environ)
    with mock.patch.object(
        environ, "__getitem__", autospec=True, side_effect=environ.__getitem__
    ) as read:
        for name in PRELOADED:
            import_module(name)
    gc.freeze()  # Or each fork's collector would copy every page.
    names = {os.fsdecode(call.args[1]) for call in read.call_args_list}
    return {name: os.environ.get(name) for name in names if name.startswith("RAY_")}


def _can_replace(worker, settings):
    """Not a worker with another Ray, other settings for it, or another view of disks or network."""
    environ = {"RAY_CLIENT_MODE": "0", **worker["environ"]}  # Importing Ray sets this.
    return (
        Path(worker["argv"][1]).parents[2].samefile(sys.modules["ray"].__path__[0])
        and all(environ.get(name) == value for name, value in settings.items())
        and all(
            os.readlink(f"/proc/{worker['pid']}/ns/{kind}") == os.readlink(f"/proc/self/ns/{kind}")
            for kind in ("mnt", "net")
        )
    )


def _die_with_peer(descriptor):
    """Have the kernel kill this process when the other end of a silent pipe or socket closes."""
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _become(worker, streams):
    import numpy as np
    import ray
    import torch

    os.setpgid(0, 0)  # Ray kills a worker's whole process group.
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(worker["cwd"])
    os.environ.clear()
    os.environ.update(worker["environ"])
    ray._config.initialize(b"")  # Ray's C++ side reads RAY_JOB_ID and the like again.
    np.random.seed()  # Python's own generator is reseeded by the fork.
    torch.default_generator.seed()
    sys.argv = worker["argv"][1:]
    vendored = os.path.join(ray.__path__[0], "thirdparty_files")
    sys.path[:] = [vendored, os.path.dirname(sys.argv[0]), *worker["path"]]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with forked_workers():
        sys.exit(subprocess.call(sys.argv[1:]))
