"""The time that a token takes on two stages, beside transformers in one process with as many threads as a stage has.

    torchrun --nproc-per-node 2 benchmarks/generation.py [--model NAME] [--tokens N] [--rounds N]

The two take turns, and must give the same greedy text. It exits 1 if they do not.
"""

import argparse
import statistics
import sys
import time
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagewise import Pipeline

PROMPT = "Tell the story of how the first railway across the Alps was built."


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""


def timed(model: Any, prompt: Any, tokens: int) -> tuple[torch.Tensor, list[float]]:
    """The text, and the milliseconds of each token after the first."""
    clock = Clock()
    text = model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, streamer=clock)
    return text, [1e3 * (after - before) for before, after in pairwise(clock.times[1:])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    pipe = Pipeline.from_pretrained(options.model)
    chat = [{"role": "user", "content": PROMPT}]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(pipe.device)
    is_first = dist.get_rank() == 0
    whole = (
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(pipe.device) if is_first else None
    )
    rounds: dict[str, list[list[float]]] = {"Two stages": [], "One process": []}
    is_equal = True
    for _ in range(options.rounds):
        text, times = timed(pipe, prompt, options.tokens)
        rounds["Two stages"].append(times)
        if is_first:
            expected, times = timed(whole, prompt, options.tokens)
            rounds["One process"].append(times)
            is_equal &= torch.equal(text, expected)
        dist.barrier()
    if is_first:
        print(f"{torch.get_num_threads()} thread(s) each. The texts are {'equal' if is_equal else 'NOT equal'}.\n")
        print("| Milliseconds a token (median) | All | First quarter | Last quarter |\n|---|---:|---:|---:|")
        quarter = options.tokens // 4
        for name, runs in rounds.items():
            parts = (slice(None), slice(quarter), slice(-quarter, None))
            medians = [statistics.median(each for times in runs for each in times[part]) for part in parts]
            print(f"| {name} | {' | '.join(f'{median:.1f}' for median in medians)} |")
    return int(not is_equal)


if __name__ == "__main__":
    sys.exit(main())
