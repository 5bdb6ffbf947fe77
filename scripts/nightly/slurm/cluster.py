"""A Slurm cluster on this machine: a controller and two nodes, each a host with its own name and address."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from scripts.nightly.hosts import Host, Network

NODES = ("node1", "node2")
PROGRAMS = ("ip", "nsenter", "munged", "slurmctld", "slurmd", "sbatch")

_GPUS = 8

_SLURM_CONF = """\
ClusterName=stagewise
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=2,batch_sched_delay=0
DefMemPerCPU=100
GresTypes=gpu
MailProg=/bin/true
MinJobAge=3600
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    """Slurm's names for the nodes are not their host names and do not resolve, which Slurm allows.

    Each node claims eight GPUs. They are empty files that no job is told of, so jobs train on the CPU.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    @contextlib.contextmanager
    def running(self) -> Iterator["Cluster"]:
        """The daemons and their jobs end with their hosts."""
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge_options = [f"--{option}={self._folder}/munge.{suffix}" for option, suffix in files.items()]
        with Network(self._folder / "network") as network:
            self._controller = network.add_host("controller")
            nodes = {node: network.add_host(f"host-of-{node}") for node in NODES}
            self._write_configuration(nodes)
            self._start(self._controller, "munged", "--foreground", "--force", *munge_options)
            wait_until((self._folder / "munge.socket").exists, "munged to listen")
            self._start(self._controller, "slurmctld", "-D")
            for node, host in nodes.items():
                self._start(host, "slurmd", "-D", "-N", node)
            ready = f"{len(NODES)} idle"
            wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %t") == ready, "the nodes to register")
            yield self

    def run(self, *command: object, variables: Mapping[str, str] | None = None) -> str:
        """Run one of Slurm's commands on the controller, and return what it printed."""
        environment = self._environment | dict(variables or {})
        return subprocess.check_output(self._controller.command(*command), env=environment, text=True).strip()

    def _write_configuration(self, nodes: Mapping[str, Host]) -> None:
        folder, lines = self._folder, []
        for node, host in nodes.items():
            (folder / f"spool-{node}").mkdir()
            names = f"NodeName={node} NodeHostname={host.name} NodeAddr={host.address}"
            lines.append(f"{names} CPUs={os.cpu_count()} RealMemory=4000 Gres=gpu:{_GPUS}")
        configuration = _SLURM_CONF.format(controller=self._controller.name, folder=folder, nodes="\n".join(lines))
        (folder / "slurm.conf").write_text(configuration)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{_GPUS - 1}] Flags=no_gpu_env\n")
        # No cgroup is used, but the plugin for version 2 would ask systemd for one.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for number in range(_GPUS):
            (folder / f"gpu{number}").touch()
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def _start(self, host: Host, *daemon: str) -> None:
        with (self._folder / f"{host.name}-{daemon[0]}.log").open("w") as log:
            subprocess.Popen(host.command(*daemon), env=self._environment, stdout=log, stderr=log)


def wait_until(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.3)
