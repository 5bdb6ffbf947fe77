"""A Slurm cluster on this machine: a controller and two nodes, each a host with its own name, address and processes."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

CONTROLLER = "controller"
NODES = ("node1", "node2")
PROGRAMS = ("ip", "unshare", "munged", "slurmctld", "slurmd", "sbatch")

_ADDRESSES = {CONTROLLER: "10.77.0.1", "node1": "10.77.0.2", "node2": "10.77.0.3"}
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

# The shell stays as the first process of its namespace, to reap the job steps that detach themselves.
_BOOT = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && "$@"; exit'


class Cluster:
    """Slurm's names for the nodes are not their host names and do not resolve, which Slurm allows.

    Each node claims eight GPUs. They are empty files that no job is told of, so jobs train on the CPU.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    @contextlib.contextmanager
    def running(self) -> Iterator["Cluster"]:
        self._write_configuration()
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge_options = [f"--{option}={self._folder}/munge.{suffix}" for option, suffix in files.items()]
        with contextlib.ExitStack() as stack:
            self._connect_hosts(stack)
            self._start(stack, CONTROLLER, "munged", "--foreground", "--force", *munge_options)
            wait_until((self._folder / "munge.socket").exists, "munged to listen")
            self._start(stack, CONTROLLER, "slurmctld", "-D")
            for node in NODES:
                self._start(stack, node, "slurmd", "-D", "-N", node)
            wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %t") == "2 idle", "the nodes to register")
            yield self

    def run(self, *command: object, cwd: Path | None = None, variables: Mapping[str, str] | None = None) -> str:
        """Run one of Slurm's commands on the controller, and return what it printed."""
        return subprocess.check_output(
            ["ip", "netns", "exec", _namespace(CONTROLLER), *map(str, command)],
            cwd=cwd,
            env=self._environment | dict(variables or {}),
            text=True,
        ).strip()

    def _write_configuration(self) -> None:
        folder, hosts, nodes = self._folder, ["127.0.0.1 localhost"], []
        for host, address in _ADDRESSES.items():
            hosts.append(f"{address} {_host_name(host)}")
        for node in NODES:
            (folder / f"spool-{node}").mkdir()
            names = f"NodeName={node} NodeHostname={_host_name(node)} NodeAddr={_ADDRESSES[node]}"
            nodes.append(f"{names} CPUs={os.cpu_count()} RealMemory=4000 Gres=gpu:{_GPUS}")
        controller = f"{_host_name(CONTROLLER)}({_ADDRESSES[CONTROLLER]})"
        configuration = _SLURM_CONF.format(controller=controller, folder=folder, nodes="\n".join(nodes))
        (folder / "slurm.conf").write_text(configuration)
        (folder / "hosts").write_text("\n".join(hosts) + "\n")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{_GPUS - 1}] Flags=no_gpu_env\n")
        # No cgroup is used, but slurmd would look for their version and give up: the hosts have none mounted.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for number in range(_GPUS):
            (folder / f"gpu{number}").touch()
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def _connect_hosts(self, stack: contextlib.ExitStack) -> None:
        """The bridge is in the controller's namespace, so the machine's own network stays as it is."""
        for host, address in _ADDRESSES.items():
            subprocess.run(["ip", "netns", "add", _namespace(host)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", _namespace(host)])
            if host == CONTROLLER:
                _ip(host, "link add eth0 type bridge")
            else:
                _ip(CONTROLLER, f"link add {host} type veth peer name eth0 netns {_namespace(host)}")
                _ip(CONTROLLER, f"link set {host} master eth0 up")
            _ip(host, f"address add {address}/24 dev eth0")
            _ip(host, "link set eth0 up")
            _ip(host, "link set lo up")

    def _start(self, stack: contextlib.ExitStack, host: str, *daemon: str) -> None:
        """A daemon has a process namespace of its own, so all that it has started ends with it."""
        command = ["ip", "netns", "exec", _namespace(host), "unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        command += ["bash", "-c", _BOOT, "boot", _host_name(host), str(self._folder / "hosts"), *daemon]
        log = stack.enter_context((self._folder / f"{host}-{daemon[0]}.log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, env=self._environment, stdout=log, stderr=log))
        stack.callback(process.kill)


def wait_until(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.3)


def _host_name(host: str) -> str:
    return f"host-{list(_ADDRESSES).index(host)}"


def _namespace(host: str) -> str:
    return f"stagewise-slurm-{os.getpid()}-{host}"


def _ip(host: str, command: str) -> None:
    subprocess.run(["ip", "-netns", _namespace(host), *command.split()], check=True)
