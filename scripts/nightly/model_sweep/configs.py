"""Tiny models: transformers' default configs, with small sizes and nothing random in the forward."""

import copy
import re
from typing import Any

import torch
import transformers

from scripts.nightly.model_sweep.particular import PARTICULAR

LAYERS, VOCABULARY, MOST_PARAMETERS = 6, 128, 60_000_000
FIRST_SPECIAL_TOKEN = 100

# A config takes those of these settings that it has.
SIZES: dict[Any, str] = {
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_blocks layers speech_encoder_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions decoder_vocab_size "
    "max_encoder_position_embeddings max_decoder_position_embeddings",
    64: "hidden_size n_embd d_model emb_dim dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "hidden_size_global input_embedding_size output_embedding_size out_hidden_size text_hidden_size "
    "encoder_hidden_size projection_dim output_dim vision_output_dim projector_input_dim projector_output_dim "
    "adapter_in_dim adapter_out_dim pooler_output_size output_hidden_size vision_hidden_size output_channels",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner n_inner ffn_hidden_size dim_ff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size dense_intermediate_size projector_hidden_size mlp_dim "
    "alignment_intermediate_size projection_intermediate_size speech_encoder_intermediate_size conv_channels "
    "subsampling_conv_channels downsample_hidden_size projection_hidden_dim moe_hidden_size",
    16: "head_dim global_head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank "
    "index_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input swa_head_dim d_kv "
    "num_position_embeddings num_patches max_source_positions",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads linear_num_key_heads "
    "linear_num_value_heads index_n_heads index_topk sliding_window num_experts num_local_experts n_routed_experts "
    "moe_num_experts attention_heads attention_window num_query_tokens latent_query_num mm_tokens_per_image "
    "resampler_n_latents",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

# Encoders of images and sound.
SMALL |= {"mask_time_prob": 0.0, "vae_std": 0.0, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
TOWER_LAYERS = dict.fromkeys(("num_hidden_layers", "encoder_layers", "depth", "num_global_layers"), 3)
PATCH, PATCHES_A_SIDE = 4, 4
MODALITIES = ("image", "video", "audio")
_TOWER = re.compile("vision|audio|qformer|perceiver|projector|sam_|vq_")
_WIDTHS = ("hidden_sizes", "conv_dim", "embed_dims", "neck_hidden_sizes", "base_attn_unit_dims")
_LAYER_INDICES = ("deepstack_visual_indexes", "fullatt_block_indexes", "global_attn_indexes")


def small_settings(config: transformers.PreTrainedConfig, given: dict[str, Any]) -> dict[str, Any]:
    """``given`` holds further settings, for the configs that have them."""
    settings: dict[str, Any] = {}
    small, defaults = SMALL | given, config.to_dict()
    for name, value in defaults.items():
        if name in config.sub_configs and value is not None:
            inner = getattr(config, name)
            inner_given = TOWER_LAYERS if _TOWER.search(name) else given
            settings[name] = {"model_type": inner.model_type, **small_settings(inner, inner_given)}
        elif isinstance(value, list | tuple):
            settings |= _small_list(name, value)
        elif name in small:
            settings[name] = small[name]
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            settings[name] = 0.0
        elif re.search("_token_(id|index)$", name):
            settings |= _special_token(name, value, list(defaults))
    settings |= _small_images(defaults)
    for name, value in PARTICULAR.get(config.model_type, {}).items():
        is_nested = name in config.sub_configs and name in settings
        settings[name] = settings[name] | value if is_nested else value
    return settings


def _small_list(name: str, values: Any) -> dict[str, Any]:
    if name in _WIDTHS:
        return {name: [max(8, width // 8) for width in values]}
    if "drop" in name:
        return {name: [0.0] * len(values)}
    if name in _LAYER_INDICES:
        return {name: [1]}
    return {name: [min(depth, 2) for depth in values]} if name == "depths" else {}


def _special_token(name: str, value: int | None, names: list[str]) -> dict[str, int]:
    """A token of its own, within the small vocabulary and above the words."""
    kind = name.partition("_token_")[0]
    if kind in MODALITIES:
        return {name: FIRST_SPECIAL_TOKEN + MODALITIES.index(kind)}
    number = [each for each in names if "_token_" in each].index(name)
    return {name: FIRST_SPECIAL_TOKEN + len(MODALITIES) + number} if (value or 0) >= VOCABULARY else {}


def _small_images(defaults: dict[str, Any]) -> dict[str, Any]:
    """A model with levels halves its images several times, so it needs larger ones."""
    has_levels = "depths" in defaults or "hidden_sizes" in defaults or "patch_size" not in defaults
    sizes = {"image_size": 64} if has_levels else {"image_size": PATCH * PATCHES_A_SIDE, "patch_size": PATCH}
    settings = {}
    for name in sizes.keys() & defaults.keys():
        settings[name] = [sizes[name]] * 2 if isinstance(defaults[name], list | tuple) else sizes[name]
    return settings


def build(model_type: str, device: str, auto_class: Any = transformers.AutoModelForCausalLM, **settings: Any) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    is_causal = auto_class is transformers.AutoModelForCausalLM
    config = kind(**copy.deepcopy(small_settings(kind(), {"is_decoder": True} if is_causal else {})))
    config.update({"architectures": [], **settings})  # Where a type has several classes, the first.
    torch.manual_seed(0)
    with torch.device(device):
        return auto_class.from_config(config, dtype=torch.float32).train()
