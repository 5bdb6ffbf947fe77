"""Peak memory and speed of tokenizing and packing conversations, for a small file and a large one.

    python benchmarks/chat_memory.py [--conversations 10000 100000] [--model NAME]

Each file is read in a fresh process with an empty cache, as JSON Lines and as one JSON list on a single line.
It exits 1 if the largest file takes over 10% more memory than the smallest.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.data import build_dataloader, build_tokenizer
from torchtitan.stagewise.models.hf_repository import fetch_model

WORDS = " ".join(topics.values()).split()
ALLOWED_GROWTH = 1.1


def records(count: int) -> Iterator[str]:
    """Conversations of one or two exchanges, made of passages of Python's language reference."""
    generator = random.Random(0)
    for _ in range(count):
        messages = []
        for role in ("user", "assistant") * generator.randint(1, 2):
            start = generator.randrange(len(WORDS) - 100)
            messages.append({"role": role, "content": " ".join(WORDS[start : start + generator.randint(5, 40)])})
        yield json.dumps({"messages": messages})


def write_file(path: Path, count: int) -> None:
    opening, separator, closing = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w") as file:
        for number, record in enumerate(records(count)):
            file.write((separator if number else opening) + record)
        file.write(closing)


def measure(config: JobConfig) -> tuple[float, float]:
    """The seconds until the first batch, and the process's peak resident memory in MB."""
    started = time.monotonic()
    next(iter(build_dataloader(1, 0, build_tokenizer(config), config)))
    return time.monotonic() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--conversations", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    config = JobConfig()
    config.model.name, config.model.hf_assets_path = "transformers", str(fetch_model(arguments.model, weights=False))
    grew = False
    for name in ("chats.jsonl", "chats.json"):
        peaks = []
        for count in sorted(arguments.conversations):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, name)
                write_file(path, count)
                config.training.dataset, config.training.cache_folder = str(path), folder
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    seconds, peak = process.submit(measure, config).result()
                size = path.stat().st_size / 1e6
            print(f"{name:12}{count:>9,} conversations {size:7.1f} MB on disk {seconds:7.1f} s {peak:7.0f} MB at peak")
            peaks.append(peak)
        grew |= peaks[-1] > ALLOWED_GROWTH * peaks[0]
    return int(grew)


if __name__ == "__main__":
    sys.exit(main())
