"""What a call of a stage costs beside its own layers, as the model around it gets deeper.

The first and the last stage have two tiny layers each, at every depth. The table gives the CPU time of a forward
without gradients: the median of many, on one thread. The last row is a whole, unsplit model of two such layers.

    python benchmarks/autoforward.py [--depths 8 32 128]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from stagewise import Pipeline, plan_stages, split_model
from stagewise.pipeline.planning import stage_units
from stagewise.training.links import Message

REPEATS = 200


def llama(depth: int) -> nn.Module:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=depth, use_cache=False, **sizes))


def milliseconds(module: Callable[[Any], Any], given: Any) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.process_time()
        module(given)
        times.append(time.process_time() - started)
    return statistics.median(times) * 1e3


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--depths", type=int, nargs="+", default=[8, 32, 128], help="at least 5")
    depths = parser.parse_args().depths
    if min(depths) < 5:
        parser.error("--depths takes at least 5, for the two ends and a stage between them")
    torch.set_num_threads(1)
    tokens = torch.randint(32, (2, 8))
    print(
        "| Layers of the model | Pipeline: first stage | Last | split_model: first part | Last |\n" + "|---:" * 5 + "|"
    )
    for depth in depths:
        units = stage_units(model := llama(depth))
        modules = [units[:3], units[3:-4], units[-4:]]
        stages = Pipeline(model, layout=plan_stages(model, 1, modules=modules), schedule="Interleaved1F1B")._stages
        calls = [partial(stages.call, index, {"input_ids": tokens}) for index in range(3)]
        first, middle, last = (split_model(model, plan_stages(model, 3, modules=modules), rank)[0] for rank in range(3))
        ends = [
            (calls[0], Message()),
            (calls[2], calls[1](calls[0](Message()))),
            (first, tokens),
            (last, middle(first(tokens))),
        ]
        print(f"| {depth} |", *(f"{milliseconds(*end):.2f} ms |" for end in ends), flush=True)
    print(f"| 2, unsplit | {milliseconds(llama(2), tokens):.2f} ms | | | |")


if __name__ == "__main__":
    main()
