"""Finds out whether a model keeps apart the conversations that share a row, by trying a narrow copy of it.

transformers builds a mask for packed rows from ``position_ids``, but a model may make its own mask, or have recurrent
or convolutional layers that no mask reaches. Nothing in its config says so.
"""

import json
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from torchtitan.stagewise.data.disk_cache import CacheEntry, digest

_VOCABULARY = 128
_LENGTHS = (7, 10)
_ROUNDING = 1e-3
_MOST_PARAMETERS = 100_000_000
# Widths only: the copy keeps each layer, and each setting that chooses what a layer does.
_NARROW = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCABULARY),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head", "n_heads", "num_heads"), 2),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "n_inner"), 8),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "expert_ffn_hidden_size"), 4),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input", "rotary_dim"), 8),
    "pad_token_id": 0,
}
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "floor_scale", "index_topk")


def isolation_check(model_folder: Path, seq_len: int, cache: Path) -> CacheEntry:
    """The cache entry for the trial of one model. ``obstacle_to_packing`` reads it."""
    key = digest((model_folder / "config.json").read_bytes().hex(), seq_len, version("transformers"))
    return CacheEntry(cache / "isolation" / key, partial(_write_verdict, model_folder, seq_len))


def obstacle_to_packing(check: CacheEntry) -> str:
    """Why the model must have one conversation in each row; empty if it can have more."""
    return json.loads((check.fill() / "obstacle.json").read_bytes())


def _write_verdict(model_folder: Path, seq_len: int, folder: Path) -> None:
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            isolated = _keeps_sequences_apart(_narrow_copy(model_folder, seq_len))
        obstacle = "" if isolated else "the model does not treat packed conversations as it treats each alone"
    except Exception as error:  # Whatever keeps the trial from running, one conversation in each row is right.
        obstacle = f"the model could not be tried on packed conversations ({type(error).__name__})"
    (folder / "obstacle.json").write_text(json.dumps(obstacle))


def _narrow_copy(model_folder: Path, seq_len: int) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(model_folder, trust_remote_code=False)
    narrow = type(config).from_dict(_narrowed(config.to_dict(), seq_len))
    build = partial(AutoModelForCausalLM.from_config, narrow, dtype=torch.float32, trust_remote_code=False)
    with torch.device("meta"):
        if build().num_parameters() > _MOST_PARAMETERS:
            raise MemoryError
    model = build().eval().requires_grad_(False)
    for parameter in model.parameters():  # A gate that starts at zero would hide its path.
        parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def _narrowed(settings: dict[str, Any], seq_len: int) -> dict[str, Any]:
    narrow = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict):
            narrow[name] = _narrowed(value, seq_len)
        elif isinstance(value, int) and name in _NARROW:
            narrow[name] = min(value, _NARROW[name])
        elif isinstance(value, int) and name in _WINDOWS and 0 < value < seq_len:
            narrow[name] = 4  # The job's rows are longer than the window, so the trial's must be too.
    return narrow


def _keeps_sequences_apart(model: Any) -> bool:
    """The second of two packed sequences must get the logits that it gets alone, and send the first no gradient."""
    first, second = (torch.randint(3, _VOCABULARY, (1, length)) for length in _LENGTHS)
    alone = model(second, use_cache=False).logits

    embedded: list[torch.Tensor] = []

    def track(module: torch.nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    model.get_input_embeddings().register_forward_hook(track)
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    packed = model(torch.cat([first, second], 1), position_ids=positions, use_cache=False).logits[:, _LENGTHS[0] :]
    (gradient,) = torch.autograd.grad(packed.square().sum(), embedded[0])
    leaks = bool(gradient[:, : _LENGTHS[0]].any())
    return not leaks and bool((packed - alone).abs().max() <= _ROUNDING * alone.abs().max())
