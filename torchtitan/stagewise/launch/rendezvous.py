"""How the nodes of a job find each other, however far apart in time they start."""

import contextlib
import logging
import socket
import time
from collections.abc import Iterator

from torch.distributed import DistNetworkError, DistStoreError
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousTimeoutError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname, parse_rendezvous_endpoint
from torch.distributed.launcher import LaunchConfig

from stagewise.errors import StagewiseError

logger = logging.getLogger("stagewise")

_POLL_SECONDS = 0.5
_CONNECT_SECONDS = 5
_ADVICE = "Check the other nodes' logs and PET_RDZV_ENDPOINT, or raise comm.join_timeout_seconds."


@contextlib.contextmanager
def joining_nodes(launch: LaunchConfig, timeout_seconds: int) -> Iterator[None]:
    """Give every node so long to turn up, and turn torchrun's errors about other nodes into one message."""
    launch.rdzv_configs.setdefault("join_timeout", timeout_seconds)
    if launch.rdzv_backend == "static":  # It has one timeout for everything, and LaunchConfig has filled that in.
        launch.rdzv_configs["timeout"] = max(int(launch.rdzv_configs["timeout"]), timeout_seconds)
    if _is_store_client(launch):
        _wait_for_store(*parse_rendezvous_endpoint(launch.rdzv_endpoint, DEFAULT_PORT), timeout_seconds)
    try:
        yield
    except RendezvousTimeoutError as error:
        waited = launch.rdzv_configs["join_timeout"]
        raise StagewiseError(f"not all {launch.min_nodes} nodes joined the job within {waited} s. {_ADVICE}") from error
    except (RendezvousError, DistNetworkError, DistStoreError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        raise StagewiseError(
            f"the rendezvous at {launch.rdzv_endpoint} failed or was closed ({cause}). See the first node's log."
        ) from error


def _is_store_client(launch: LaunchConfig) -> bool:
    """Whether another node hosts the store, by torchrun's own rules."""
    settings = launch.rdzv_configs
    if launch.rdzv_backend == "static":
        return settings["rank"] != 0
    if launch.rdzv_backend != "c10d" or settings.get("store_type", "tcp") != "tcp":
        return False
    if "is_host" in settings:
        return str(settings["is_host"]).lower() in ("0", "false", "f", "no", "n")
    return not _matches_machine_hostname(parse_rendezvous_endpoint(launch.rdzv_endpoint, DEFAULT_PORT)[0])


def _wait_for_store(host: str, port: int, timeout_seconds: int) -> None:
    """torchrun gives the first node 60 s, and that node may be tokenizing or downloading for much longer.

    Raising torchrun's ``read_timeout`` would also delay noticing that the first node has died.
    """
    deadline = time.monotonic() + timeout_seconds
    announced = False
    while True:
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise StagewiseError(
                    f"the first node did not answer at {host}:{port} within {timeout_seconds} s ({error}). {_ADVICE}"
                ) from error
        if not announced:
            logger.info("Waiting up to %d s for the first node at %s:%d", timeout_seconds, host, port)
            announced = True
        time.sleep(_POLL_SECONDS)
