"""Measures each command's time and extra memory on a large Llama checkpoint, in our format and in stock DCP's.

    python benchmarks/commands.py [--gigabytes 10] [--folder /tmp]

It needs Linux, and free disk space of three times the size. Extra memory is a command's peak resident set less that
of the same command on a tiny checkpoint, which has the same imports. It exits 1 if a command exceeds twice the
largest tensor plus 256 MB; for an average, whose sum is in float32, three times.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

LARGE = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
TINY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
LARGEST_TENSOR = 2 * LARGE["hidden_size"] * LARGE["vocab_size"]
LAYER_BYTES = 2 * LARGE["hidden_size"] * (4 * LARGE["hidden_size"] + 3 * LARGE["intermediate_size"])
BOUND = 2 * LARGEST_TENSOR + 256 * 10**6
READ_ONE_TENSOR = """
import json, sys, time
from stagewise import open_checkpoint
started = time.monotonic()
tensor = open_checkpoint(sys.argv[1])["output.weight"]
print(json.dumps({"bytes_read": tensor.nbytes, "seconds": time.monotonic() - started}))
"""


class Measure(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    load: float
    report: dict


def write_input(folder: Path, sizes: dict[str, int], layers: int) -> None:
    """Two stages of a bfloat16 Llama under PP0_ and PP1_ prefixes, saved by stock DCP."""
    import torch
    import torch.distributed.checkpoint as dcp

    from stagewise.huggingface.model_config import read_model_config
    from stagewise.tools.reference_model import ReferenceModel

    config = {"model_type": "llama", "num_attention_heads": 32, "num_hidden_layers": layers, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = ReferenceModel.from_config(read_model_config(folder)).namings[1].shapes
    tensors = {shape: torch.randn(shape).bfloat16() for shape in set(shapes.values())}  # DCP writes each use anew.
    state = {}
    for name, shape in shapes.items():
        pieces = name.split(".")
        if pieces[0] == "layers":
            stage, number = divmod(int(pieces[1]), (layers + 1) // 2)
            state[f"PP{stage}_layers.{number}.{'.'.join(pieces[2:])}"] = tensors[shape]
        else:
            state[f"PP{int(pieces[0] != 'tok_embeddings')}_{name}"] = tensors[shape]
    writer = dcp.FileSystemWriter(folder / "stock", single_file_per_rank=False)
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        dcp.save(state, storage_writer=writer, no_dist=True)


def run(*arguments: object, program: tuple[str, str] = ("-m", "stagewise")) -> Measure:
    started = time.monotonic()
    command = [sys.executable, *program, *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended):
        sys.exit(f"{' '.join(command)} failed:\n{output.decode()}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Measure(
        time.monotonic() - started, cpu_seconds, usage.ru_maxrss * 1024, os.getloadavg()[0], json.loads(output)
    )


def warm(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for file in folder.iterdir():
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def evict(folder: Path) -> None:
    for file in folder.iterdir():
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_all(folder: Path, sizes: dict[str, int], layers: int) -> Iterator[tuple[str, Measure]]:
    folder.mkdir()
    writer = get_context("spawn").Process(target=write_input, args=(folder, sizes, layers))
    writer.start()  # In a process of its own: a child's peak memory begins at its parent's.
    writer.join()
    stock, ours, model = folder / "stock", folder / "ours", folder / "model"
    yield "inspect, stock DCP", run("inspect", stock)
    warm(stock)
    yield "verify, stock DCP", run("verify", stock)
    yield "diff, stock DCP", run("diff", stock, stock)
    yield "repair", run("repair", stock, ours)
    shutil.rmtree(stock)
    yield "inspect", run("inspect", ours)
    warm(ours)
    yield "verify", run("verify", ours, "--against", folder)
    yield "export to one file", run("export", ours, folder / "weights.pt")
    (folder / "weights.pt").unlink()
    yield "export to Hugging Face", run("export", ours, model, "--config", folder / "config.json")
    yield "import", run("import", model, folder / "imported")
    shutil.rmtree(model)
    yield "diff", run("diff", ours, folder / "imported")
    yield "average of two", run("average", ours, folder / "imported", "--output", folder / "mean")
    evict(ours)
    yield "open_checkpoint and its largest tensor, cold", run(ours, program=("-c", READ_ONE_TENSOR))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=10.0)
    parser.add_argument("--folder", help="where the checkpoints go for the time of the run")
    options = parser.parse_args()
    layers = max(2, -int((2 * LARGEST_TENSOR - options.gigabytes * 1e9) // LAYER_BYTES))
    print(f"{(2 * LARGEST_TENSOR + layers * LAYER_BYTES) / 1e9:.1f} GB on {os.cpu_count()} cores;", end=" ")
    print(f"largest tensor {LARGEST_TENSOR / 1e6:.0f} MB, so the bound is {BOUND / 1e6:.0f} MB\n")
    print("| Command | Seconds | CPU seconds | Peak MB | Extra MB | GB/s after start-up | Load average |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    exceeded = False
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        baseline = dict(measure_all(Path(scratch, "tiny"), TINY, 2))
        for name, found in measure_all(Path(scratch, "large"), LARGE, layers):
            extra, report = found.peak_bytes - baseline[name].peak_bytes, found.report
            speed = f"{report['bytes_read'] / report['seconds'] / 1e9:.2f}" if "bytes_read" in report else ""
            cells = f"{found.seconds:.1f} | {found.cpu_seconds:.1f} | {found.peak_bytes / 1e6:.0f} | {extra / 1e6:.0f}"
            print(f"| {name} | {cells} | {speed} | {found.load:.1f} |", flush=True)
            exceeded |= extra > BOUND + LARGEST_TENSOR * name.startswith("average")
    sys.exit(exceeded)


if __name__ == "__main__":
    main()
