"""transformers' own ``generate``, run on every rank over a model whose forward goes through the stages."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stagewise.errors import ConfigError
from stagewise.pipeline.autoforward.replay.random_state import random_state, set_random_state
from stagewise.pipeline.wrappers import without_peft
from stagewise.training.microbatches import Batch
from stagewise.training.randomness import Draws
from stagewise.training.runner import Runner

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_UNSUPPORTED = ("assistant_model", "custom_generate", "guidance_scale", "cache_implementation", *_CACHE_ARGUMENTS)


def generate(runner: Runner, draws: Draws, arguments: Batch) -> Any:
    """The model's ``generate`` runs on a copy with no memory, whose forward is the stages'."""
    stages, device = runner.stages, runner.ranks.device
    if not (stages.replays or stages.is_whole) or (runner.ranks.dp_degree > 1 and runner.replicas.is_in_lockstep):
        raise ConfigError(
            "generate() needs the model's own forward, and replicas that Pipeline itself has sharded. "
            "Export the model with save_pretrained(), and use transformers."
        )
    whole: Any = stages.whole_model()
    arguments = stages.on_device(arguments)
    # Every rank samples, from the same logits, so each must start from the first stage's generators.
    set_random_state(runner.links.share(random_state(device), 0), device)

    def run(keywords: Callable[[int], Batch], keep: Callable[[Any], Any], function: Any) -> Any:
        output = runner.decode(keywords, draws, function)
        return runner.links.share(output and keep(output), runner.last_stage.rank)

    model, source = without_peft(whole), without_peft(stages.parts[0])
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise ConfigError(f"{type(model).__name__} does not generate. Use predict().")
    if model is not whole and whole.active_peft_config.is_prompt_learning:
        raise ConfigError("generate() does not take an adapter that learns a prompt. Export it, and use peft.")
    model.generation_config = copy.deepcopy(source.generation_config)
    _check_options(model, arguments)
    if not _has_plain_cache(model):  # Other kinds hold state that no stand-in has. Each token then reads all the text.
        arguments = arguments | {"use_cache": False}
    model.generation_config.cache_implementation = None
    caches: dict[int, Any] = {}

    @functools.wraps(model.forward)
    def forward(**inputs: Any) -> Any:
        name = next((name for name in _CACHE_ARGUMENTS if inputs.get(name) is not None), None)
        if name is None:
            return run(lambda stage: inputs, _last_logits, None)
        if not caches:
            caches.update({stage: copy.deepcopy(inputs[name]) for stage in stages.indices})
        tokens = next(inputs[key] for key in _TOKENS if inputs.get(key) is not None)
        length = inputs[name].get_seq_length() + tokens.shape[1]
        output = run(lambda stage: inputs | {name: caches[stage]}, _last_logits, None)
        for cache in (inputs[name], *caches.values()):
            _fill_other_layers(cache, len(tokens), length, device)
        output[name] = inputs[name]
        return output

    if model.config.is_encoder_decoder:
        encoder = model.get_encoder()
        encoder.forward = functools.wraps(encoder.forward)(
            lambda **inputs: run(lambda stage: inputs, lambda output: output, _encoder_of)
        )
    model.forward = forward
    model._supports_mm_encoder_outputs = lambda: False  # Images then go through the stages with the prompt.
    streamer = _Streamer(arguments["streamer"]) if arguments.get("streamer") is not None else None
    sequences = model.eval().generate(**arguments | {"streamer": streamer})
    if streamer is not None and streamer.error is not None:
        raise streamer.error
    return sequences


class _Streamer:
    """A streamer may be given to one rank alone. If it fails, that rank must still take part until the text ends."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self.error: Exception | None = None

    def put(self, tokens: torch.Tensor) -> None:
        self._call("put", tokens)

    def end(self) -> None:
        self._call("end")

    def _call(self, method: str, *args: Any) -> None:
        try:
            if self.error is None:
                getattr(self._streamer, method)(*args)
        except Exception as error:
            self.error = error


def _check_options(model: Any, arguments: Batch) -> None:
    config = copy.deepcopy(arguments.get("generation_config") or model.generation_config)
    config.update(**{key: value for key, value in arguments.items() if not isinstance(value, torch.Tensor)})
    asked = [key for key in _UNSUPPORTED if arguments.get(key) is not None]
    asked += [key for key in ("output_attentions", "output_hidden_states") if getattr(config, key, None)]
    if (config.num_beams or 1) > 1:
        asked.append(f"beam search (num_beams={config.num_beams})")
    if config.get_generation_mode().value not in ("greedy_search", "sample"):
        asked.append(config.get_generation_mode().value.replace("_", " "))
    if config.max_time is not None:  # The ranks' clocks would stop them at different tokens.
        asked.append("max_time")
    if asked:
        raise ConfigError(
            f"A pipeline generates greedily or by sampling, and does not take {asked[0]}. Leave it out, or pass "
            "num_beams=1; for anything else, export the model with save_pretrained() and use transformers."
        )


def _has_plain_cache(model: Any) -> bool:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    if not model._supports_default_dynamic_cache():
        return False
    layers = DynamicCache(config=model.config.get_text_config(decoder=True)).layers
    return bool(layers) and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def _fill_other_layers(cache: Any, rows: int, length: int, device: torch.device) -> None:
    """Masks and positions go by the length of a cache's first layers, so those of other stages get a byte a token."""
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        if missing := length - layer.get_seq_length():
            nothing = torch.zeros(rows, 1, missing, 1, dtype=torch.uint8, device=device)
            layer.update(nothing, nothing)


def _last_logits(output: Any) -> Any:
    return type(output)(logits=output.logits[:, -1:])


def _encoder_of(part: nn.Module) -> Any:
    return part.get_encoder()  # type: ignore[operator]
