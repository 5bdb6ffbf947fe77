"""Hosts on one Linux machine, each with its own name, address and local disk. It needs root, iproute2 and util-linux.

    with Network(folder) as network:
        first, second = network.add_host("first"), network.add_host("second")
        second.limit_rate("1gbit")
        subprocess.run(second.command("getent", "hosts", "first"))

A host is a network, a mount and a UTS namespace, with a veth to a switch. All have the same path, `network.local_disk`,
for their own disk, and share the rest of the file system. The machine's own network is neither changed nor reachable,
and the namespaces end with the processes in them.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
from pathlib import Path
from typing import Self

INTERFACE = "eth0"


class _Namespaces:
    """Held open by a process that ends with its standard input, and so with this process."""

    def __init__(self) -> None:
        hold = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            raise SystemExit("Could not create namespaces. Run this as root, or under `unshare --map-root-user`.")
        self.pid = self._holder.pid

    def command(self, *arguments: object) -> list[str]:
        """A command line that runs `arguments` here, in the caller's working directory."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={Path.cwd()}", *map(str, arguments)]

    def run(self, *arguments: object) -> None:
        subprocess.run(self.command(*arguments), check=True)

    def close(self) -> None:
        self._holder.kill()
        self._holder.communicate()


class Host(_Namespaces):
    def __init__(self, name: str, number: int, switch: _Namespaces, folder: Path) -> None:
        super().__init__()
        self.name, self.address = name, f"10.77.0.{number}"
        self.disk = folder / f"disk-{number}-{name}"
        """The host's local disk, as seen from outside."""
        self._switch, self._port = switch, f"port{number}"
        self.disk.mkdir()
        switch.run("ip", "link", "add", self._port, "type", "veth", "peer", "name", INTERFACE, "netns", self.pid)
        switch.run("ip", "link", "set", self._port, "master", "switch", "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", INTERFACE)
        self.run("ip", "link", "set", INTERFACE, "up")
        self.run("ip", "link", "set", "lo", "up")
        self.run("hostname", name)
        self.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        self.run("mount", "--bind", self.disk, folder / "local")

    def limit_rate(self, rate: str) -> None:
        """Limit what the host sends, in tc's units, such as "1gbit"."""
        bucket = ["tbf", "rate", rate, "burst", "128kb", "limit", "100mb"]
        self.run("tc", "qdisc", "replace", "dev", INTERFACE, "root", *bucket)

    def cut_link(self) -> None:
        """Packets vanish in both directions, and neither side is told."""
        self._switch.run("ip", "link", "set", self._port, "nomaster")

    def mend_link(self) -> None:
        self._switch.run("ip", "link", "set", self._port, "master", "switch")

    def processes(self) -> list[int]:
        """All that were started on this host."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns" / "net") == own and int(process.name) != self.pid:
                    found.append(int(process.name))
        return sorted(found)

    def signal_all(self, number: signal.Signals) -> None:
        """SIGSTOP freezes the host, SIGCONT thaws it, and SIGKILL ends all that runs on it."""
        reached: set[int] = set()
        while remaining := sorted(set(self.processes()) - reached):  # A process may have forked meanwhile.
            for pid in remaining:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            reached.update(remaining)

    def close(self) -> None:
        self.signal_all(signal.SIGKILL)
        super().close()


class Network:
    """A switch and its hosts, which know each other by name. `folder` takes their disks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self.local_disk = self._folder / "local"
        self.local_disk.mkdir(parents=True)
        (self._folder / "hosts").write_text("127.0.0.1 localhost\n::ffff:127.0.0.1 localhost-mapped\n")
        self._switch = _Namespaces()
        self._switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
        self.hosts: list[Host] = []

    def add_host(self, name: str) -> Host:
        host = Host(name, len(self.hosts) + 1, self._switch, self._folder)
        self.hosts.append(host)
        with (self._folder / "hosts").open("a") as names:  # torch looks its peers up by their IPv6 form.
            names.write(f"{host.address} {name}\n::ffff:{host.address} {name}-mapped\n")
        return host

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for namespaces in (*self.hosts, self._switch):
            namespaces.close()


def enter(host_pid: int) -> None:
    """Move this process, which must have one thread, to the host with that `pid`. It is for a fork server's child."""
    directory, libc = Path.cwd(), ctypes.CDLL(None, use_errno=True)
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{host_pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the host's {kind} namespace")
    os.chdir(directory)
