"""A tiny model of every type that transformers and vLLM share.

Each is its type's default config, shrunk by one rule and then by its entry in `TEXT` and `WHOLE`.
"""

import copy
from functools import cache

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

LISTED = """
    qwen3 qwen3_moe minimax_m2 qwen3_5 qwen3_5_moe qwen3_next qwen3_vl qwen3_vl_moe gemma3 gemma4
    gpt_oss glm4_moe deepseek_v3 llama4 mistral3 nemotron_h granite granitemoehybrid lfm2 olmo3
""".split()
SHARED = """
    afmoe apertus arcee aria axk1 beam blip-2 bloom cohere cohere2 cohere2_moe cohere2_vision
    cohere_compass cosmos3_edge cwm deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4
    diffusion_gemma dory dots3_note dots3_note_text emu3 ernie4_5 ernie4_5_moe ernie4_5_vl_moe
    exaone exaone4 exaone4_5 exaone_moe falcon falcon_h1 flex_olmo flint gemma gemma2 gemma3
    gemma3_text gemma3n gemma3n_text gemma4 gemma4_text gemma4_unified glm glm4 glm4_moe
    glm4_moe_lite glm4v glm4v_moe glm5_next glm_moe_dsa glm_ocr gpt-sw3 gpt2 gpt_bigcode
    gpt_neox gpt_oss gptj granite granite4_vision granite_docling granite_swa granitemoe
    granitemoe_swa granitemoehybrid granitemoeshared hrm_text hunyuan_v1_dense hunyuan_v1_moe
    hunyuan_vl hy_v3 hy_v4 hy_v4_vl hyperclovax idefics3 inkling2 inkling2_loop inkling_mm_model
    inkling_text internlm3 internvl iquestcoder jais2 kimi_linear kolibri1 laguna lfm2 lfm2_moe
    lfm2_vl lfm3 lfm3_vl llama llama4 llama4_text llava llava_next llava_next_video
    llava_onevision longcat_flash mamba2 mellum mimo_v2_flash minicpm3 minicpm_ocr minicpmv4_6
    minicpmv4_7 minimax_m2 minimax_m3_vl ministral3 mistral mistral3 mixtral modernbert-decoder
    molmo2 moss_transcribe_diarize muse_glimmer muse_spark nemotron nemotron_h nemotron_h_omni
    olmo olmo2 olmo3 olmo_hybrid olmoe opt paddleocr_vl paligemma param2moe phi phi3 qianfan_ocr
    qwen2 qwen2_5_omni_thinker qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl
    qwen3_vl_moe qwen4_exp qwen4_exp_text sarvam_mla sarvam_moe seed_oss shieldgemma2 smollm3
    smolvlm stablelm starcoder2 step3p7 vaultgemma youtu zamba2 zaya
""".split()
# Why a shared type has no tiny model that reads text alone, and can be saved and loaded again.
UNUSABLE = {
    "blip-2": "its forward pass needs an image",
    "gemma3n": "its tower needs timm",
    "shieldgemma2": "transformers loads its files only as an image classifier",
}

VOCABULARY, HIDDEN = 384, 128
FIRST_SPECIAL_ID = 362  # past the ids of `models.make_tokenizer`, and two that a test may add


def _by_word(table):
    return {key: size for keys, size in table.items() for key in keys.split()}


TEXT_SIZES = _by_word(
    {
        "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCABULARY,
        "hidden_size n_embd word_embed_proj_dim ple_embed_dim moe_hidden_size": HIDDEN,
        "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim": 256,
        "ffn_hidden_size": 256,
        "max_position_embeddings n_positions": 512,
        "sliding_window sliding_window_size attention_chunk_size local_attention": 16,
        # Attention
        "num_attention_heads n_head swa_num_attention_heads num_sliding_attention_heads": 4,
        "num_attention_heads_per_layer": 4,
        "num_key_value_heads swa_num_key_value_heads": 2,
        "head_dim swa_head_dim query_pre_attn_scalar": 32,
        "rotary_dim": 16,
        "q_lora_rank kv_lora_rank o_lora_rank index_head_dim qk_head_dim": 64,
        "qk_nope_head_dim qk_rope_head_dim v_head_dim": 32,
        "index_n_heads o_groups": 2,
        "index_topk": 16,
        # Experts. 192 makes neither a matrix nor gate and up together square.
        "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts": 2,
        "n_group topk_group": 1,
        "moe_intermediate_size expert_ffn_hidden_size": 192,
        "shared_expert_intermediate_size shared_experts_intermediate_size share_expert_dim": 256,
        "moe_shared_expert_intermediate_size shared_intermediate_size": 256,
        "first_k_dense_replace num_dense_layers": 1,
        # Linear attention and state spaces
        "linear_key_head_dim linear_value_head_dim linear_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads linear_num_heads": 4,
        "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
        "mamba_d_head mamba_head_dim mamba_headdim": 32,
        "mamba_d_ssm": 256,
        "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size": 16,
        "n_groups": 2,
        "hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank router_hidden_size": 64,
    }
)
TOWER_SIZES = _by_word(
    {
        "hidden_size embed_dim d_model encoder_hidden_size adapter_in_dim adapter_input_size": 64,
        "vision_hidden_size downsample_hidden_size": 64,
        "intermediate_size encoder_ffn_dim moe_intermediate_size": 192,
        "projector_hidden_size projection_hidden_dim projection_intermediate_size": 256,
        "alignment_intermediate_size": 256,
        "out_hidden_size text_hidden_size adapter_out_dim output_dim projection_dim": HIDDEN,
        "num_hidden_layers depth encoder_layers conf_num_hidden_layers": 2,
        "num_attention_heads num_heads num_key_value_heads encoder_attention_heads": 2,
        "head_dim": 32,
        "num_position_embeddings position_embedding_size": 64,
        "num_local_experts": 4,
        "insert_layer_id": 0,
    }
)
DEPTHS = ("num_hidden_layers", "n_layer", "num_layers")
PATTERNS = ("layer_types", "layers_block_type", "mlp_layer_types", "indexer_types")
# Made from other settings, when left out.
DERIVED = (
    "per_layer_config",
    "full_attn_idxs",
    "moe_layers",
    "hybrid_layer_ids",
    "rope_scaling_layers",
)

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 0.5}
SHARED_KEYS = {"layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 192}
ROPE = {"rope_type": "default", "rope_theta": 1e4}


def _mrope(*section):
    return {"rope_parameters": {"mrope_section": list(section)}}


# By the type of the language model's config. Some keys are only vLLM's, as published models have.
TEXT = {
    "cohere_compass_text": {"rope_parameters": {FULL: ROPE | {"mrope_section": [6, 6, 4]}}},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "diffusion_gemma_text": {"global_head_dim": 64, "top_k_experts": 2} | EXPERTS,
    "dory": {"layer_types": [SLIDING, FULL, SLIDING]}
    | _by_word({"n_input_layers n_recurrent_layers n_output_layers": 1}),
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 64},
    "gemma3n_text": SHARED_KEYS | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": SHARED_KEYS | {"global_head_dim": 64},
    "gemma4_unified_text": {"global_head_dim": 64},
    "glm4_moe": {"head_dim": 32},
    "granite": MULTIPLIERS,
    "granitemoehybrid": MULTIPLIERS | {"layer_types": [LINEAR, FULL]},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 2, "num_hidden_layers": 3},
    "inkling_text": {"logits_mup_width_multiplier": 1.0},
    "lfm2": {"layer_types": ["conv", FULL], "block_auto_adjust_ff_dim": False}
    | {"conv_dim": HIDDEN, "block_dim": HIDDEN},
    "lfm2_moe": {"layer_types": ["conv", FULL]},
    "llama4_text": {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "longcat_flash": {"zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "minimax_m2": {"scoring_func": "sigmoid", "rotary_dim": 32},
    "qwen3_vl_moe_text": _mrope(6, 5, 5) | {"norm_topk_prob": True},
    "qwen4_exp_text": _mrope(6, 5, 5)
    | _by_word({"indexer_n_heads indexer_compress_ratio": 2, "indexer_kv_heads": 1})
    | {"indexer_head_dim": 32, "indexer_budget": 16},
    "step3p5": {"sliding_window": 16},
    "youtu": {"pad_token_id": None},  # transformers zeroes that row while it loads
    "zamba2": {"attention_hidden_size": 256, "attention_head_dim": 64, "num_key_value_heads": 4}
    | {"kv_channels": 32, "num_query_groups": 4},
    "zaya": {"num_experts_per_tok": 1},
    **_by_word(
        {
            "cohere cohere2 cohere2_moe": {"logit_scale": 0.5},
            "qwen3_5_text qwen3_5_moe_text": _mrope(2, 1, 1),
            "glm4v_moe_text": _mrope(2, 3, 3),
            "qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text paddleocr_vl_text": _mrope(4, 6, 6),
            "glm4v_text glm_ocr_text": _mrope(4, 6, 6),
            "qwen3_vl_text qwen3_omni_moe_text": _mrope(6, 5, 5),
            "cosmos3_edge_text hy_v4_vl_text": _mrope(6, 5, 5),
            "ernie4_5_vl_moe_text": _mrope(6, 6, 4),
            "hunyuan_vl_text": _mrope(4, 4, 4, 4),
        }
    ),
}
# By the type of the whole model, for what lies around its language model.
WHOLE = {
    "emu3": {
        "vocabulary_map": {"<image>": 362, "<|extra_200|>": 363, "<|visual token 000000|>": 364},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1, 2], "codebook_size": 16}
        | {"num_res_blocks": 1, "attn_resolutions": []},
    },
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {"vision_config": {"position_embedding_size": 48}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "2/4"},
    "inkling_mm_model": {
        "vision_config": {"n_layers": 4, "patch_size": 4},
        "audio_config": {"n_mel_bins": 4},
    },
    "llama4": {
        "vision_config": {"intermediate_size": 256, "patch_size": 8, "image_size": 32}
        | _by_word({"projector_input_dim projector_output_dim vision_output_dim": HIDDEN})
    },
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "muse_spark": {
        "audio_config": {"patch_sizes": [16, 6], "hidden_sizes": [32, 64], "depths": [1, 1]}
    },
    "qwen2_vl": {"vision_config": {"hidden_size": HIDDEN}},
    "shieldgemma2": {"mm_tokens_per_image": 4},
    "step3p7": {"vision_config": {"mlp_ratio": 3.0}},
}


def tiny_config(model_type, **text_settings):
    """The type's tiny config. The settings go to its language model."""
    default = _default(model_type)
    around = WHOLE.get(model_type, {})
    text = default.get_text_config()
    settings = _tiny_text(text.to_dict(), TEXT.get(text.model_type, {}), text_settings)
    if text is not default:
        whole = _shrunk(default.to_dict(), TOWER_SIZES)
        for name, kind in default.sub_configs.items():
            if name != "text_config" and (whole.get(name) or name in around):
                whole[name] = _tiny_tower(whole[name] or kind().to_dict())
        tied = {key: value for key, value in text_settings.items() if key == "tie_word_embeddings"}
        settings = _merged(whole | tied | {"text_config": settings}, around)
    settings = _with_special_ids(settings, {})
    return type(default)(**settings | {"architectures": [class_name(model_type)]})


def tiny_model(model_type, seed=0, **text_settings):
    """The type's tiny model in float32, with no weight left at zero or one."""
    config = tiny_config(model_type, **text_settings)
    return random_model(getattr(transformers, class_name(model_type)), config, seed)


def random_model(model_class, config, seed=0):
    torch.manual_seed(seed)
    model = model_class._from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not tensor.is_floating_point():
                continue
            if tensor.ndim > 1 and tensor.requires_grad and min(tensor.shape[-2:]) > 1:
                tensor.normal_(std=0.06)
            elif tensor.requires_grad or name.endswith("bias"):
                tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def class_name(model_type):
    return (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)[
        model_type
    ]


@cache
def _default(model_type):
    return AutoConfig.for_model(model_type)


def _tiny_text(default, oddities, chosen):
    settings = _shrunk(default, TEXT_SIZES)
    if "kv_lora_rank" in settings:  # latent attention has a key for each query
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "moe_intermediate_size" not in settings and any("experts" in key for key in settings):
        settings["intermediate_size"] = TEXT_SIZES["moe_intermediate_size"]
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    changes = _merged(oddities, chosen)
    depth = next((changes[key] for key in DEPTHS if key in chosen), None)
    for given in (chosen, oddities):
        depth = depth or next((len(given[key]) for key in PATTERNS if key in given), None)
    depth = depth or next((changes[key] for key in DEPTHS if key in changes), None)
    settings = _merged(_shallow(settings, depth), changes)
    for key in set(PATTERNS) & set(oddities) - set(chosen):
        settings[key] = (oddities[key] * depth)[:depth]
    return settings


def _tiny_tower(default):
    settings = _shrunk(default, TOWER_SIZES)
    if isinstance(patch := settings.get("patch_size"), int) and isinstance(
        settings.get("image_size"), int
    ):
        settings["image_size"] = 4 * patch
    for key in settings.keys() & {"deepstack_visual_indexes", "fullatt_block_indexes"}:
        settings[key] = [0]
    for key in settings.keys() & set(PATTERNS):
        settings[key] = [settings[key][0], settings[key][-1]]
    return settings


def _shrunk(default, sizes):
    """The settings with these sizes, wherever the default has a size at all."""
    settings = {k: copy.deepcopy(v) for k, v in default.items() if k not in DERIVED}
    for key in settings.keys() & sizes.keys():
        if isinstance(settings[key], list):
            settings[key] = [sizes[key]] * len(settings[key])
        elif settings[key] or key in ("head_dim", "num_key_value_heads", "num_experts_per_tok"):
            settings[key] = sizes[key]
    return settings


def _shallow(settings, depth):
    """The settings with only the first block of each kind, repeated to two blocks or `depth`."""
    depths = [key for key in DEPTHS if key in settings]
    full = settings[depths[0]] if depths else len(settings["layers_block_type"])
    lists = [k for k, v in settings.items() if isinstance(v, list) and len(v) == full]
    kinds = list(dict.fromkeys(zip(*(settings[key] for key in lists), strict=True)))
    depth = depth or max(len(kinds), 2)
    blocks = zip(*(kinds * depth)[:depth], strict=True)
    return (
        settings | dict.fromkeys(depths, depth) | dict(zip(lists, map(list, blocks), strict=True))
    )


def _with_special_ids(settings, ids):
    """The settings with every token id inside the vocabulary. Equal ids stay equal."""
    moved = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("_config"):
            moved[key] = _with_special_ids(value, ids)
        elif (
            key.endswith(("_id", "_token_index")) and isinstance(value, int) and value >= VOCABULARY
        ):
            moved[key] = ids.setdefault(value, FIRST_SPECIAL_ID + len(ids))
    return moved


def _merged(settings, changes):
    merged = dict(settings)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(settings.get(key), dict)
        merged[key] = _merged(settings[key], value) if nested else copy.deepcopy(value)
    return merged
