"""Upstream's Llama with tied embeddings and any feed-forward width, and the sizes of Llama 2."""

import math
from dataclasses import dataclass
from typing import Any

from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.models.llama3.model.model import FeedForward, Transformer


@dataclass
class LlamaArgs(TransformerModelArgs):
    enable_weight_tying: bool = False
    hidden_dim: int | None = None
    """The feed-forward width, where upstream's formula does not give it."""


class Llama(Transformer):
    """Upstream's Llama, with what small pretrained ones need: tied embeddings and any feed-forward width."""

    def __init__(self, model_args: LlamaArgs) -> None:
        super().__init__(model_args)
        if model_args.hidden_dim:
            for layer in self.layers.values():  # FeedForward takes two thirds of the width that it is given.
                layer.feed_forward = FeedForward(model_args.dim, math.ceil(1.5 * model_args.hidden_dim), 1, None)
        if model_args.enable_weight_tying:
            self.output.weight = self.tok_embeddings.weight


def _llama2(vocab_size: int = 32000, **sizes: Any) -> LlamaArgs:
    return LlamaArgs(vocab_size=vocab_size, max_seq_len=4096, rope_scaling_args=RoPEScalingArgs(1.0), **sizes)


LLAMA2_FLAVORS = {
    "debugmodel": _llama2(vocab_size=2048, dim=256, n_layers=8, n_heads=16),
    "7B": _llama2(dim=4096, n_layers=32, n_heads=32),
    "13B": _llama2(dim=5120, n_layers=40, n_heads=40),
    "70B": _llama2(dim=8192, n_layers=80, n_heads=64, n_kv_heads=8, ffn_dim_multiplier=1.3, multiple_of=4096),
}
