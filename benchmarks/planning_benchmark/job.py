"""What each rank of a synthetic Llama-3-405B job holds, under PP x FSDP x TP 8 and torchtitan's keys."""

import math
from collections.abc import Iterator
from functools import cache

import torch

from stagewise import Layout, Stage
from stagewise.checkpoint.format.index import GROUPS_PREFIX, STATE_PREFIX, Shape
from stagewise.checkpoint.state.items import Kind
from stagewise.checkpoint.state.shards import ShardInfo

TP = 8
LAYERS, WIDTH, KEY_WIDTH, HIDDEN, VOCABULARY = 126, 16384, 1024, 53248, 128256

# Each weight's shape, and the dimension that tensor parallelism cuts.
Weights = dict[str, tuple[Shape, int | None]]
BLOCK: Weights = {
    "attention.wq": ((WIDTH, WIDTH), 0),
    "attention.wk": ((KEY_WIDTH, WIDTH), 0),
    "attention.wv": ((KEY_WIDTH, WIDTH), 0),
    "attention.wo": ((WIDTH, WIDTH), 1),
    "feed_forward.w1": ((HIDDEN, WIDTH), 0),
    "feed_forward.w2": ((WIDTH, HIDDEN), 1),
    "feed_forward.w3": ((HIDDEN, WIDTH), 0),
    "attention_norm": ((WIDTH,), None),
    "ffn_norm": ((WIDTH,), None),
}
ENDS: Weights = {
    "tok_embeddings": ((VOCABULARY, WIDTH), 0),
    "norm": ((WIDTH,), None),
    "output": ((VOCABULARY, WIDTH), 0),
}
SETTINGS = {**torch.optim.AdamW([torch.zeros(1)], fused=True).defaults, "initial_lr": 1e-3}


@cache
def weights_of(modules: tuple[str, ...]) -> Weights:
    blocks = {f"{module}.{name}": BLOCK[name] for module in modules if module not in ENDS for name in BLOCK}
    return {f"{name}.weight": found for name, found in (blocks | {m: ENDS[m] for m in modules if m in ENDS}).items()}


def llama_layout(layers: int, pp: int) -> Layout:
    units = [("tok_embeddings",), *((f"layers.{layer}",) for layer in range(layers)), ("norm", "output")]
    runs = [units[stage * len(units) // pp : (stage + 1) * len(units) // pp] for stage in range(pp)]
    stages = tuple(Stage(index, index, sum(run, ())) for index, run in enumerate(runs))
    return Layout(stages, {name: shape for stage in stages for name, (shape, _) in weights_of(stage.modules).items()})


def infos_of(rank: int, world_size: int, layout: Layout, with_values: bool = True) -> Iterator[ShardInfo]:
    """Weights and both moments; ``with_values``, the step counts and hyperparameters too."""
    fsdp = world_size // (layout.pp_degree * TP)
    for name, (shape, tp_dim) in weights_of(layout.stages[rank // (fsdp * TP)].modules).items():
        offsets, sizes = [0] * len(shape), list(shape)
        for dim, index, count in ((tp_dim, rank % TP, TP), (0, rank // TP % fsdp, fsdp)):
            if dim is not None:
                full = math.ceil(sizes[dim] / count)
                offsets[dim] += index * full
                sizes[dim] = max(0, min(full, sizes[dim] - index * full))
        box = shape, tuple(offsets), tuple(sizes)
        yield ShardInfo(name, Kind.PARAMETER, 0, torch.float32, *box)
        for slot, form in (("step", ((), (), ())), ("exp_avg", box), ("exp_avg_sq", box))[not with_values :]:
            yield ShardInfo(_key(STATE_PREFIX, name, slot), Kind.OPTIMIZER, 0, torch.float32, *form, name)
        for setting in SETTINGS if with_values else ():
            yield ShardInfo(_key(GROUPS_PREFIX, name, setting), Kind.OPTIMIZER, parameter=name)


@cache
def _key(prefix: str, parameter: str, slot: str) -> str:
    return f"{prefix}{parameter}.{slot}"
