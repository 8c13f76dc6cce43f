"""Several hosts on one machine, made of Linux namespaces. It needs root and iproute2.

Each host has its own network, name, /etc/hosts, /dev/shm and disk. All other files are shared.
Their one link leads to a bridge on the host `head`, so no packet can leave the cluster.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.harness.launchers import ROOT

INTERFACE = "eth0"
_SUBNET = "10.213.0"
_NAMESPACES = ("net", "uts", "mnt")
_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"

# Holds a host's namespaces open. When the test's end of its pipe closes, also because the test was
# killed, it ends every process that has been started in them.
_KEEPER = """
set -e
hostname "$1"
ip link set lo up
mount -t tmpfs shm /dev/shm
mount --bind "$2/$1/disk" "$2/disk"
mount --bind "$2/$1/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
echo up
read -r _ || true
for process in /proc/[0-9]*; do
    if [ "$process/ns/net" -ef /proc/$$/ns/net ] && [ "$process" != /proc/$$ ]; then
        kill -KILL "${process#/proc/}" || true
    fi
done 2>/dev/null
"""


def what_is_missing(*programs):
    """Why a cluster that runs these programs cannot be made here, or None."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "needs root on Linux"
    needed = ("ip", "unshare", "nsenter", *programs)
    missing = [name for name in needed if not shutil.which(name, path=_PATH)]
    return f"needs {', '.join(missing)}" if missing else None


def wait_until(condition, what, deadline_s=240):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + deadline_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"missed the deadline for {what}"
        time.sleep(0.2)
    return value


@dataclass(frozen=True)
class Host:
    """It can be passed to a rank, which may then cut its own link at the step that it chooses."""

    name: str
    address: str
    folder: Path
    _keeper: int
    _bridges_keeper: int

    @property
    def disk(self):
        """This host's own disk, as the test sees it. On the host it is `Cluster.disk`."""
        return self.folder / "disk"

    def start(self, *words, cwd=None, env=None, **options):
        """Like Popen. The environment is the test's, with gloo on the cluster's network."""
        variables = {**os.environ, "PATH": _PATH, "PYTHONPATH": str(ROOT)}
        variables |= {"GLOO_SOCKET_IFNAME": INTERFACE, **(env or {})}
        enter = ["nsenter", f"--target={self._keeper}", "--net", "--uts", "--mount"]
        return subprocess.Popen(
            [*enter, "env", f"--chdir={cwd or self.folder}", *map(str, words)],
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.DEVNULL,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options},
        )

    def run(self, *words, deadline_s=240, **options):
        """Returns the output of a command that must succeed."""
        process = self.start(*words, **options)
        output, _ = process.communicate(timeout=deadline_s)
        assert process.returncode == 0, f"{words} on {self.name}:\n{output}"
        return output

    def enter(self):
        """Move this process to the host. It must have one thread, as a newly forked one has."""
        libc = ctypes.CDLL(None, use_errno=True)
        for namespace in _NAMESPACES:
            with open(f"/proc/{self._keeper}/ns/{namespace}") as file:
                if libc.setns(file.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.name}'s {namespace}")

    def cut(self):
        """From now on its packets vanish, and no peer gets an error."""
        self._on_bridge("ip", "link", "set", self.name, "nomaster")

    def mend(self):
        self._on_bridge("ip", "link", "set", self.name, "master", INTERFACE)

    def slow_down(self, bits_per_second):
        """Limit the rate of the packets to this host."""
        limits = ("rate", f"{bits_per_second}bit", "burst", "4kb", "latency", "30s")
        self._on_bridge("tc", "qdisc", "replace", "dev", self.name, "root", "tbf", *limits)

    def kill(self):
        """SIGKILL all that runs on it, the caller last. Peers get a reset unless it is cut."""
        network = os.stat(f"/proc/{self._keeper}/ns/net")
        found = []
        for pid in set(psutil.pids()) - {self._keeper}:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(f"/proc/{pid}/ns/net"), network):
                    found.append(pid)
        others = [pid for pid in found if pid != os.getpid()]
        # Stopped first, or one process could report the death of another.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in others:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        if os.getpid() in found:
            os.kill(os.getpid(), signal.SIGKILL)

    def lose_power(self):
        self.cut()
        self.kill()

    def resolve_own_name_to_loopback(self):
        """As Debian's and Ubuntu's installers set a host up."""
        hosts = self.folder / "hosts"
        hosts.write_text(hosts.read_text().replace(f"{self.address} ", "127.0.1.1 "))

    def _on_bridge(self, *words):
        enter = ["nsenter", f"--target={self._bridges_keeper}", "--net"]
        subprocess.run([*enter, *words], check=True, env={"PATH": _PATH})


class Cluster:
    """`head`, and `nodes` named node1, node2 and so on. Use it in a `with` statement."""

    def __init__(self, nodes=2):
        self._names = ["head", *(f"node{number}" for number in range(1, nodes + 1))]
        self._exit = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as self._exit:
            # Not pytest's folder: the paths of Unix sockets must be short.
            self.folder = Path(self._exit.enter_context(tempfile.TemporaryDirectory()))
            self.folder.chmod(0o755)
            # The same path is another disk on each host.
            self.disk = self.folder / "disk"
            self.disk.mkdir()
            # Names come from files alone, so that no lookup waits for a name server.
            (self.folder / "nsswitch.conf").write_text(
                "passwd: files\ngroup: files\nhosts: files\n"
            )
            self.head = self._add_host("head", bridge=None)
            self.nodes = [self._add_host(name, self.head) for name in self._names[1:]]
            self._exit = self._exit.pop_all()
        return self

    def __exit__(self, *_):
        self._exit.close()

    def _address_of(self, name):
        return f"{_SUBNET}.{10 + self._names.index(name)}"

    def _add_host(self, name, bridge):
        folder = self.folder / name
        (folder / "disk").mkdir(parents=True)
        known = [f"{self._address_of(each)} {each}\n" for each in self._names]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *known]))
        keeper = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "bash", "-c", _KEEPER, "-", name, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": _PATH},
            start_new_session=True,  # Ctrl-C must leave it to clean up
        )
        self._exit.enter_context(keeper)
        assert keeper.stdout.readline() == b"up\n", f"cannot make the namespaces of {name}"
        bridges_keeper = bridge._keeper if bridge else keeper.pid
        host = Host(name, self._address_of(name), folder, keeper.pid, bridges_keeper)
        if bridge is None:
            host.run("ip", "link", "add", INTERFACE, "type", "bridge")
        else:
            cable = ("type", "veth", "peer", "name", INTERFACE, "netns", keeper.pid)
            bridge.run("ip", "link", "add", name, "up", "master", INTERFACE, *cable)
        host.run("ip", "address", "add", f"{host.address}/24", "dev", INTERFACE)
        host.run("ip", "link", "set", INTERFACE, "up")
        return host
