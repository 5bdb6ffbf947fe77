"""One process saves to and loads from a local S3 server, through a proxy that is as slow as an object store.

    python -m benchmarks.object_store [--megabytes 300 1200]

Put SeaweedFS's `weed` on PATH: moto reads a whole object for each ranged request, and so would be the limit.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import stagewise
from tests.s3 import BUCKET, running_server
from tests.s3_proxy import running_proxy

RATE, LATENCY = 10e6, 0.02
TENSOR_MEGABYTES = (1, 4, 20, 25)
ACTIONS: dict[str, Callable[[str, torch.nn.Module], object]] = {
    "Stagewise, save": lambda url, model: stagewise.save(f"{url}/ours", model=model),
    "Stagewise, load": lambda url, model: stagewise.load(f"{url}/ours", model=model),
    "Stock DCP, save": lambda url, model: dcp.save(model.state_dict(), checkpoint_id=f"{url}/stock"),
    "Stock DCP, load": lambda url, model: dcp.load(model.state_dict(), checkpoint_id=f"{url}/stock"),
}


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(action: str, megabytes: int, environment: dict[str, str]) -> tuple[float, int]:
    """Seconds, and the rise of the peak memory. A small save and load come first, for their imports."""
    warnings.simplefilter("ignore")
    os.environ.update(environment)
    for name in (action.replace("load", "save"), action):
        ACTIONS[name](f"s3://{BUCKET}/warm-up", torch.nn.Linear(2, 2))
    sizes = TENSOR_MEGABYTES * (megabytes // sum(TENSOR_MEGABYTES))
    weights = [torch.rand(size * 250, 1000, generator=torch.Generator().manual_seed(n)) for n, size in enumerate(sizes)]
    model = torch.nn.ParameterList([weight.clone() if "save" in action else weight * 0 for weight in weights])
    before, started = peak_bytes(), time.perf_counter()
    ACTIONS[action](f"s3://{BUCKET}/{megabytes}", model)
    result = time.perf_counter() - started, peak_bytes() - before
    if not all(map(torch.equal, model, weights)):
        raise SystemExit(f"{action} gave wrong tensors.")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[300, 1200], help="stock DCP runs for the first")
    sizes = parser.parse_args().megabytes
    print("| Size | Case | Seconds | Times one connection's rate | Most requests at once | Extra memory |")
    print("|---" * 6 + "|")
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(Path(folder)) as server,
        running_proxy(server.endpoint, bytes_per_second=RATE, latency=LATENCY) as proxy,
    ):
        for megabytes in sizes:
            for action in list(ACTIONS)[: None if megabytes == sizes[0] else 2]:
                proxy.forget()
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, extra = pool.submit(
                        measure, action, megabytes, proxy.environment(server.environment)
                    ).result()
                figures = f"{seconds:.1f} | {megabytes * 1e6 / seconds / RATE:.1f} | {proxy.most_in_flight}"
                print(f"| {megabytes:,} MB | {action} | {figures} | {extra / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
