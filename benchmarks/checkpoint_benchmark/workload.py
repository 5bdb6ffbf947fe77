"""The state that is saved: a Llama's weights and Adam moments, on two ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.models.llama3 import Transformer, TransformerModelArgs

from stagewise import Layout, plan_stages, split_model

_BYTES_PER_PARAMETER = 12
_TOKENS = 128


@dataclass
class Workload:
    part: nn.Module
    optimizer: torch.optim.Optimizer
    layout: Layout | None
    width: int

    def flat(self) -> dict[str, Any]:
        """The same tensors as a ready state dict. Stock DCP is spared collecting them, and the hyperparameters."""
        state = dict(self.part.state_dict())
        for name, parameter in self.part.named_parameters():
            slots = self.optimizer.state.get(parameter, {})
            state |= {f"optimizer.state.{name}.{slot}": value for slot, value in slots.items()}
        return state

    def forward_and_backward(self) -> None:
        """This rank's share of a training step."""
        first = self.part.tok_embeddings is not None
        self.part(torch.arange(_TOKENS)[None] if first else torch.randn(1, _TOKENS, self.width)).mean().backward()


def two_stages(gigabytes: float, frozen_share: float = 0.0) -> Workload:
    """With ``frozen_share``, that much of the bytes is in frozen weights, which have no moments."""
    bytes_per_parameter = 1 / (frozen_share / 4 + (1 - frozen_share) / _BYTES_PER_PARAMETER)
    model = _llama(gigabytes * 1e9 / bytes_per_parameter)
    layout = plan_stages(model, dist.get_world_size())
    (part,) = split_model(model, layout, dist.get_rank(), forward="own")
    total = sum(parameter.numel() for parameter in part.parameters())
    room = total * bytes_per_parameter * (1 - frozen_share) / _BYTES_PER_PARAMETER
    for parameter in part.parameters() if frozen_share else ():
        parameter.requires_grad_(parameter.numel() <= room)
        room -= parameter.numel() * parameter.requires_grad
    return _filled(part, layout, model.model_args.dim)


def fully_sharded(gigabytes: float) -> Workload:
    model = _llama(gigabytes * 1e9 / _BYTES_PER_PARAMETER)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return _filled(model, None, model.model_args.dim)


def _llama(parameters: float) -> Transformer:
    width = 1024 if parameters < 4e8 else 2048
    per_layer = 13 * width**2
    layers = max(2, 2 * int(0.9 * parameters / per_layer / 2))
    vocabulary = max(_TOKENS, int((parameters - layers * per_layer) / (2 * width)))
    sizes = {"n_heads": 16, "n_kv_heads": 4, "ffn_dim_multiplier": 1.3, "max_seq_len": _TOKENS}
    with torch.device("meta"):
        return Transformer(TransformerModelArgs(dim=width, n_layers=layers, vocab_size=vocabulary, **sizes))


@torch.no_grad()
def _filled(part: nn.Module, layout: Layout | None, width: int) -> Workload:
    part.to_empty(device="cpu")
    part.freqs_cis = part._precompute_freqs_cis()
    optimizer = torch.optim.AdamW([p for p in part.parameters() if p.requires_grad], lr=1e-5, fused=True)
    for parameter in part.parameters():
        tensors = [parameter]
        if parameter.requires_grad:
            tensors += [torch.empty_like(parameter), torch.empty_like(parameter)]
            optimizer.state[parameter] = {"step": torch.tensor(1.0), "exp_avg": tensors[1], "exp_avg_sq": tensors[2]}
        for tensor, low in zip(tensors, (-0.02, -0.02, 0.01), strict=False):
            getattr(tensor, "_local_tensor", tensor).uniform_(low, 0.02)
    return Workload(part, optimizer, layout, width)
