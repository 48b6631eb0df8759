"""Python imports this at start-up. A Ray worker asks `tests.support.fork_server` to replace it."""

import os
import sys

WORKER_SCRIPTS = ("ray/_private/workers/default_worker.py", "ray/_private/workers/setup_worker.py")
HOSTS_CALL = ["-m", "tests.hosts.call"]


def hand_over(address):
    """Stand in for the fork until it ends. Returns only if this process must run by itself."""
    import json
    import socket

    worker = {
        "argv": sys.orig_argv,
        "environ": dict(os.environ),
        "cwd": os.getcwd(),
        "path": sys.path,
        "pid": os.getpid(),
    }
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(worker).encode() + b"\n")
        if server.recv(1):
            server.recv(1)
            os._exit(0)


if "SYNCVAL_TEST_FORK_DIRECTORY" in os.environ and (
    "".join(sys.orig_argv[1:2]).endswith(WORKER_SCRIPTS) or sys.orig_argv[1:3] == HOSTS_CALL
):
    hand_over(os.path.join(os.environ["SYNCVAL_TEST_FORK_DIRECTORY"], "socket"))
