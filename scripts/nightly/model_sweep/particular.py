"""The settings that one model type needs beside the small sizes.

They mend what those leave inconsistent, or bring back the feature that makes the model hard to split.
"""

from typing import Any

SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 3}
SHARED_INDEXER = {"indexer_types": ["full", "shared", "shared", "full", "shared", "shared"]}


def rope_sections(*sections: int) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


GEMMA4_VISION = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "patch_size": 4,
    "pooling_kernel_size": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "position_embedding_size": 16,
}
TILES = {"image_grid_pinpoints": [[16, 32]]}
PARTICULAR: dict[str, dict[str, Any]] = {
    "gemma3n_text": SHARED_KEYS,
    "gemma4_text": SHARED_KEYS,
    "gemma4_unified_text": SHARED_KEYS,
    "glm_moe_dsa": SHARED_INDEXER,
    "hy_v4": SHARED_INDEXER,
    **{name: {"head_dim": 8} for name in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 4, "num_experts_per_tok": 2},
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16, "shared_experts_intermediate_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]], "window_size": 4},
    "kimi_linear": {"num_experts_per_tok": 2, "linear_head_dim": 16, "linear_num_heads": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "rwkv": {"attention_hidden_size": 64},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 6},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3},
    "zaya": {"num_experts_per_tok": 1},
    # Models of text for other tasks.
    "albert": {"num_hidden_groups": 3},
    "funnel": {"block_sizes": [1, 1, 1]},
    "fsmt": {"src_vocab_size": 128, "tgt_vocab_size": 128},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8, "visual_embed": False},
    "lilt": {"hidden_size": 48},
    "luke": {"entity_vocab_size": 16},
    "mobilebert": {"intra_bottleneck_size": 32, "true_hidden_size": 32, "embedding_size": 32},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "perceiver": {
        "num_latents": 8,
        "d_latents": 64,
        "num_blocks": 1,
        "num_self_attends_per_block": 3,
        "max_position_embeddings": 12,
    },
    "squeezebert": {"intermediate_size": 64},
    "switch_transformers": {"decoder_start_token_id": 0},
    "t5": {"decoder_start_token_id": 0},
    "longt5": {"decoder_start_token_id": 0, "local_radius": 3},
    "udop": {"decoder_start_token_id": 0},
    "pop2piano": {"decoder_start_token_id": 0},
    **{
        f"{kind}encoder-decoder": {"decoder_start_token_id": 1, "pad_token_id": 0}
        for kind in ("", "speech-", "vision-")
    },
    # Models of images and text.
    **{f"{name}_text": rope_sections(3, 3, 2) for name in ("cosmos3_edge", "ernie4_5_vl_moe", "glm4v", "glm_ocr")},
    **{f"{name}_text": rope_sections(3, 3, 2) for name in ("hunyuan_vl", "paddleocr_vl")},
    **{f"{name}_text": rope_sections(3, 3, 2) for name in ("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni")},
    **{f"{name}_text": rope_sections(2, 1, 1) for name in ("glm4v_moe", "hy_v4_vl")},
    **dict.fromkeys(("llava_next", "llava_next_video", "llava_onevision"), TILES),
    **{f"{name}_thinker": {"vision_start_token_id": 120} for name in ("qwen2_5_omni", "qwen3_omni_moe")},
    "kimi_k25": {"projection_hidden_size": 64},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision", **GEMMA4_VISION}},
    "glm5_next_text": {"qk_rope_head_dim": 0, "index_kpool": 2, "linear_head_dim": 16, "linear_num_heads": 4},
    "janus_vqgan": {"base_channels": 32, "latent_channels": 32, "channel_multiplier": [1, 1]},
    "llama4_vision_model": {"intermediate_size": 256},
    "mllama_text_model": {"cross_attention_layers": [1, 4]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "muse_glimmer": {"out_hidden_size": 256},
    "pp_formulanet_vision": {"post_conv_in_channels": 64, "decoder_hidden_size": 64},
    "vipllava": {"vision_feature_layer": [-2, -1]},
    # Models of images.
    "hgnet_v2": {"hidden_sizes": [256, 512, 1024, 2048], "stage_numb_of_layers": [1, 1, 1, 1]},
    "mobilevit": {"patch_size": 2, "num_attention_heads": 2},
    "mobilevitv2": {"patch_size": 2, "image_size": 64},
    "textnet": {"stem_out_channels": 8},
    "bit": {"num_groups": 4},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.5, "hidden_dim": 320},
    **{key: {"embed_dim": 24, "window_size": 2} for key in ("donut-swin", "swin", "swinv2")},
    # Models of sound.
    "audio-spectrogram-transformer": {"max_length": 32, "num_mel_bins": 24},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 1, "word_boundary_layer": 2},
    "dia_decoder": {"cross_hidden_size": 64, "cross_head_dim": 16},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    **{f"granite_speech{kind}_encoder": {"hidden_dim": 64, "context_size": 16} for kind in ("", "_plus")},
    "mimi": {"upsample_groups": 64, "num_filters": 4, "codebook_size": 16},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "vibevoice_acoustic_tokenizer": {"num_filters": 2},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
}
