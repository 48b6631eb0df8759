"""Hosts made of namespaces, on a bridge that has a namespace of its own and no route out.

Nothing is changed in the namespaces of the process that makes them. Each host has its own process
ids too, and its first process ends when our pipe to it closes. The kernel then ends the rest, and
frees its mounts and links, even if we were killed.
"""

import contextlib
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.support.fork_server import fork_server, preload

ROOT = Path(__file__).parents[2]
NAMES = ("node-a", "node-b", "node-c")
# Only a hang should reach this, however busy the machine is.
PATIENCE_S = 400
# These would keep gloo and Ray on loopback, or send a client to a proxy or another cluster.
_UNSET = ("GLOO_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ADDRESS")
_UNSET_PREFIXES = ("SYNCVAL_TEST_FORK_", "RAY_AUTH_", "SLURM_", "SBATCH_", "AWS_")
_BOOT = """
set -e
hostname "$1"
mount -t tmpfs disk "$2"
mount -t tmpfs shm /dev/shm
mount --bind "$3/hosts" /etc/hosts
[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
ip link set lo up
echo up
read -r
"""


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH")


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.1)
    return value


class Process:
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as output:
            # Its input stays open, as some servers end when that closes.
            self._popen = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, **options
            )

    def output(self):
        return self._log.read_text(errors="replace")

    def running(self):
        return self._popen.poll() is None

    def await_output(self, text):
        eventually(lambda: text in self.output() or not self.running(), repr(text))
        assert text in self.output(), f"{self._log.name} failed:\n{self.output()[-8000:]}"

    def wait(self, seconds=PATIENCE_S, *, succeeded=lambda code: code == 0):
        """Its output. It must end within that time, and have succeeded."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)
        code = self._popen.returncode
        self.stop()
        assert code is not None and succeeded(code), (
            f"{self._log.name} {'hangs' if code is None else 'failed'}:\n" + (self.output()[-8000:])
        )
        return self.output()

    def stop(self):
        self._popen.stdin.close()
        if self.running():
            # nsenter's child is ended first, as only nsenter can reap it.
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self._popen.pid).children():
                    child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(10)
            self._popen.kill()
        self._popen.wait()


class Host:
    """`disk` is the same path on every host, and a different disk. `shared` is on all of them."""

    def __init__(self, name, number, directory):
        self.name = name
        self.address, self.address6 = f"10.77.0.{number}", f"fd77::{number}"
        self.disk, self.shared = directory / "disk", directory / "shared"
        self._files = directory / name
        self._files.mkdir()
        (self._files / "hosts").touch()
        self._numbers = itertools.count()
        self._processes = []
        self._servers, self._variables = contextlib.ExitStack(), {}
        namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
        self._first = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", _BOOT, "boot", name, self.disk, self._files],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._first.pid
        assert self._first.stdout.readline() == b"up\n"

    def set_names(self, addresses):
        """Write /etc/hosts."""
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        (self._files / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def ip(self, *commands):
        subprocess.run(
            ["nsenter", f"--target={self.pid}", "--net", "ip", "-batch", "-"],
            input="\n".join(commands) + "\n",
            text=True,
            check=True,
        )

    def use_forks(self, module, **variables):
        """From now on, set these variables, and fork workers and calls with `module` imported."""
        self._variables = variables
        server = fork_server(self._environment(), self._enter(ROOT))
        self._variables |= self._servers.enter_context(server)
        preload(module, environ=self._variables)

    def start(self, *command, cwd=ROOT, **variables):
        log = self._files / f"{next(self._numbers)}-{Path(command[0]).name}.log"
        environment = {**self._environment(), **variables}
        command = [*self._enter(cwd), *map(str, command)]
        self._processes.append(Process(command, log, env=environment))
        return self._processes[-1]

    def run(self, *command, **options):
        return self.start(*command, **options).wait()

    def submit(self, function, *args, **variables):
        """Start `function(*args)` in a new process. Returns a function that waits for its value."""
        path = self._files / f"{next(self._numbers)}.pickle"
        path.write_bytes(pickle.dumps((function, args)))
        process = self.start(sys.executable, "-m", "tests.hosts.call", path, **variables)

        def result():
            # Not by its exit code: a thread that waits inside torch for a lost peer aborts the
            # process if it happens to wake while Python is exiting.
            value = path.with_suffix(".value")
            print(process.wait(succeeded=lambda code: value.exists()))
            return pickle.loads(value.read_bytes())

        return result

    def close(self):
        self._servers.close()
        self._first.communicate(timeout=PATIENCE_S)
        for process in self._processes:
            process.stop()

    def _enter(self, cwd):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, f"--pid=/proc/{self.pid}/ns/pid_for_children", "env", f"--chdir={cwd}"]

    def _environment(self):
        kept = {
            name: value
            for name, value in os.environ.items()
            if name not in _UNSET
            and not name.startswith(_UNSET_PREFIXES)
            and not name.lower().endswith("_proxy")
        }
        return {
            **kept,
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self.disk)),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            **self._variables,
        }


class Network:
    """Three `hosts`, and the `switch` that holds their bridge and can run a server for them."""

    def __init__(self):
        if sys.platform != "linux" or os.geteuid() != 0:
            pytest.skip("needs root on Linux, to make namespaces")
        require("ip", "unshare", "nsenter", "mount", "hostname")
        if subprocess.run(["unshare", "--net", "--uts", "--mount", "--pid", "true"]).returncode:
            pytest.skip("needs the right to make namespaces")
        with contextlib.ExitStack() as stack:
            # Short, since Ray puts its sockets below it.
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            self.shared = directory / "shared"
            self.shared.mkdir()
            (directory / "disk").mkdir()
            self.switch, *self.hosts = (
                stack.enter_context(contextlib.closing(Host(name, number, directory)))
                for number, name in enumerate(("switch", *NAMES), 1)
            )
            self._wire()
            self.name_hosts()
            self.close = stack.pop_all().close

    def _wire(self):
        self.switch.ip(
            # Without one of its own, a bridge's address changes as its ports do.
            "link add lan address 02:00:00:00:00:01 type bridge",
            f"address add {self.switch.address}/24 dev lan",
            "link set lan up",
        )
        for host in self.hosts:
            self.switch.ip(
                f"link add {host.name} type veth peer name eth0 netns {host.pid}",
                f"link set {host.name} master lan up",
            )
            host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")

    def name_hosts(self, own=lambda host: host.address):
        """Have each host know the others by their addresses, and itself as `own(host)`."""
        known = {host.name: host.address for host in (self.switch, *self.hosts)}
        self.switch.set_names(known)
        for host in self.hosts:
            host.set_names({**known, host.name: own(host)})

    @contextlib.contextmanager
    def cut_off(self, host):
        """Drop the host's packets in silence. Its own link stays up."""
        self.switch.ip(f"link set {host.name} nomaster")
        try:
            yield
        finally:
            self.switch.ip(f"link set {host.name} master lan")

    @contextlib.contextmanager
    def kept_apart(self, *hosts):
        """Drop the packets between these hosts, which still reach the others."""
        setting = "link set {} type bridge_slave isolated {}"
        self.switch.ip(*(setting.format(host.name, "on") for host in hosts))
        try:
            yield
        finally:
            self.switch.ip(*(setting.format(host.name, "off") for host in hosts))

    @contextlib.contextmanager
    def delayed(self, host, milliseconds):
        """Delay the host's link in each direction. In user space, as not every kernel has netem."""
        require("vde_switch", "wirefilter")
        switch, hub = self.switch, self.shared / "hub"
        with contextlib.ExitStack() as stack:
            switch.ip(
                "link add detour up type bridge",
                "tuntap add near mode tap",
                "tuntap add far mode tap",
                "link set near master detour up",
                "link set far master lan up",
                f"link set {host.name} master detour",
            )
            links = [f"link delete {name}" for name in ("near", "far", "detour")]
            stack.callback(switch.ip, f"link set {host.name} master lan", *links)
            stack.callback(switch.start("vde_switch", "--hub", "--tap", "near", "--sock", hub).stop)
            eventually((hub / "ctl").exists, "vde_switch")
            wire = switch.start("wirefilter", "-v", f"{hub}:tap://far", "-d", milliseconds)
            stack.callback(wire.stop)
            yield
