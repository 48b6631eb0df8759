"""Starts Ray's workers as forks of a process that has already imported Ray and torch.

    python -m tests.support.fork_server MODULE_TO_PRELOAD COMMAND...

Those imports cost a fresh worker seconds. The process that Ray starts hands its arguments,
environment and output to the server (see `fork_site`), and the two end together.

The server has a child for what `preload` names, such as the module of the running test. That child
imports it once, from the worker's own path, and the workers are its forks.

A fork is a real process. Unlike fresh processes, forks share one hash seed, compute on one thread
whatever CPUs they hold, and have done their imports before they learn their rank. Set
SYNCVAL_TEST_FORK=0 to run on fresh processes, which is also what happens off Linux and on a Ray
before 2.61.
"""

import contextlib
import ctypes
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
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
OURS = ("ray_syncval._api.trainer", "ray_syncval._ray.trial.trainable")
# Libraries read these on import, so workers that differ in them share no imports.
LIBRARY_SETTINGS = ("TF_", "KERAS_")
# A fork inherits no threads, so no library may start any in the server.
NO_THREADS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
DIRECTORY = "SYNCVAL_TEST_FORK_DIRECTORY"
PR_SET_CHILD_SUBREAPER = 36
MAX_REQUEST_BYTES = 2**17


def forks_workers():
    return (
        sys.platform == "linux"
        and os.environ.get("SYNCVAL_TEST_FORK") != "0"
        # Ray 2.55 reads a worker's job id only on import.
        and Version(metadata.version("ray")) >= Version("2.61")
    )


@contextlib.contextmanager
def fork_server(environ, prefix=()):
    """Run a server behind that command prefix. Yields the variables that lead processes to it."""
    if not forks_workers():
        yield {}
        return
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "preload").touch()
        # Workers queue on the socket while the server imports.
        with socket.create_server(f"{directory}/socket", family=socket.AF_UNIX) as listener:
            code = f"from tests.support.fork_server import serve; serve({listener.fileno()})"
            server = subprocess.Popen(
                [*prefix, sys.executable, "-c", code],
                cwd=here.parents[1],
                env={**environ, **NO_THREADS},
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        path = filter(None, [str(here / "fork_site"), environ.get("PYTHONPATH")])
        try:
            yield {"PYTHONPATH": os.pathsep.join(path), DIRECTORY: directory}
        finally:
            server.communicate(b".")  # Any input ends it.


@contextlib.contextmanager
def forked_workers():
    """Every Ray node that this process or its children start in here gets forked workers."""
    with fork_server(os.environ) as variables, mock.patch.dict(os.environ, variables):
        yield


def preload(*modules, environ=os.environ):
    """Workers that start from now on have these modules imported, and no longer earlier ones."""
    if DIRECTORY in environ:
        (draft := Path(environ[DIRECTORY], "draft")).write_text(" ".join(modules))
        draft.replace(draft.with_name("preload"))


def serve(descriptor):
    _die_with_peer(0)
    Server(socket.socket(fileno=descriptor), _import_and_note_settings()).run()


class Server:
    """Passes each worker's request to the child that has its imports."""

    def __init__(self, listener, settings):
        self.listener, self.settings = listener, settings
        self.modules, self.children = [], {}
        self.request_files = contextlib.ExitStack()

    def run(self):
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        # Workers outlive the child that forked them, and must stay the tests' descendants.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        # Ray may end a stand-in at any moment.
        gone = (ConnectionError, FileNotFoundError, json.JSONDecodeError)
        while True:
            with self.request_files, contextlib.suppress(*gone):
                self._pass_on(self.request_files.enter_context(self.listener.accept()[0]))

    def _pass_on(self, connection):
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
        for stream in streams:
            self.request_files.callback(os.close, stream)
        with connection.makefile("rb") as lines:
            worker = json.loads(request := lines.readline())
        if not _can_replace(worker, self.settings):
            return
        modules = Path(self.listener.getsockname()).with_name("preload").read_text().split()
        if modules != self.modules:
            self._end_children()
            self.modules = modules
        only_a_launcher = worker["argv"][1].endswith("setup_worker.py")
        child = self._child(worker, [] if only_a_launcher else [*OURS, *modules])
        socket.send_fds(child, [request], [connection.fileno(), *streams])

    def _child(self, worker, modules):
        settings = {k: v for k, v in worker["environ"].items() if k.startswith(LIBRARY_SETTINGS)}
        key = (*modules, *worker["path"], *sorted(settings.items()))
        if key not in self.children:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if os.fork() == 0:
                self._end_children()
                for inherited in (ours, self.listener, self.request_files):
                    inherited.close()
                os.environ.update(settings)
                _set_path(*worker["path"])
                _run_child(theirs, modules)
            theirs.close()
            if not ours.recv(1) and modules:  # Such a worker must import them by itself.
                ours.close()
                ours = self._child(worker, [])
            self.children[key] = ours
        return self.children[key]

    def _end_children(self):
        while self.children:
            self.children.popitem()[1].close()


def _run_child(server, modules):
    """Fork for each request, until the server hangs up. It never returns, nor do its forks."""
    try:
        before = dict(os.environ)
        _import(modules)
        set_on_import = dict(os.environ.items() - before.items())
        assert not modules or len(os.listdir("/proc/self/task")) == 1, "They start a thread."
        server.send(b".")
        while True:
            request, files, _, _ = socket.recv_fds(server, MAX_REQUEST_BYTES, 4)
            if not request:
                os._exit(0)
            if os.fork() == 0:
                break
            for file in files:
                os.close(file)
    except BaseException as error:
        print(f"The fork server cannot share {modules}: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
    server.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    lifeline, *streams = files
    # Left open, even through the exec in setup_worker.py: the stand-in waits for it to close.
    os.set_inheritable(lifeline, True)
    _die_with_peer(lifeline)
    try:
        os.write(lifeline, b".")
        worker = json.loads(request)
        worker["environ"] |= set_on_import
        _become(worker, streams)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    sys.exit()


def _import(names):
    gc.disable()
    for name in names:
        import_module(name)
    gc.freeze()  # Or each fork's collector would copy every page.
    gc.enable()


def _import_and_note_settings():
    """Import what is slow. Returns the settings that Ray read meanwhile, which no fork rereads."""
    environ = type(os.environ)
    with mock.patch.object(
        environ, "__getitem__", autospec=True, side_effect=environ.__getitem__
    ) as read:
        _import(PRELOADED)
    names = {os.fsdecode(call.args[1]) for call in read.call_args_list}
    return {name: os.environ.get(name) for name in names if name.startswith("RAY_")}


def _can_replace(worker, settings):
    """Not a worker with another Ray, other settings for it, or another view of disks or network."""
    environ = {"RAY_CLIENT_MODE": "0", **worker["environ"]}  # Importing Ray sets this.
    script = worker["argv"][1]
    return (
        (script == "-m" or Path(script).parents[2].samefile(sys.modules["ray"].__path__[0]))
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
    if select.select([descriptor], [], [], 0)[0]:  # It has closed already.
        os._exit(0)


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
    if worker["argv"][1] == "-m":
        sys.argv = worker["argv"][2:]
        _set_path(worker["cwd"], *worker["path"])
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = worker["argv"][1:]
        _set_path(os.path.dirname(sys.argv[0]), *worker["path"])
        runpy.run_path(sys.argv[0], run_name="__main__")


def _set_path(*path):
    sys.path[:] = [os.path.join(sys.modules["ray"].__path__[0], "thirdparty_files"), *path]


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with forked_workers():
        preload(sys.argv[1])
        sys.exit(subprocess.call(sys.argv[2:]))
