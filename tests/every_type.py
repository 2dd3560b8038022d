"""A tiny random model of every text model type in the installed transformers. Nothing here uses regraft."""

import copy
import dataclasses
import tempfile

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

CAUSAL = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
ENCODERS = {**auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, **auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES}
VISION_LANGUAGE = ("llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "idefics3")


def _is_encoder(kind: str) -> bool:
    if kind not in CAUSAL or kind not in ENCODERS:
        return kind in ENCODERS
    # A type that can be either has a switch for it (XLM's is `causal`); one with no switch only decodes.
    config = CONFIG_MAPPING[kind]()
    return not config.is_encoder_decoder and not getattr(config, "is_decoder", getattr(config, "causal", True))


TYPES: dict[str, str] = {kind: "encoder" if _is_encoder(kind) else "causal" for kind in sorted({*CAUSAL, *ENCODERS})}

LAYERS, VOCABULARY, POSITIONS, MAX_WEIGHTS = 4, 320, 512, 5_000_000
SPECIAL_IDS = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 0}
DEPTHS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers
    num_decoder_layers num_blocks depth"""
# The most that a setting may be, under each of the names that configs give it.
CAPS = {
    name: cap
    for cap, names in [
        (LAYERS, DEPTHS),
        (VOCABULARY, "decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input entity_vocab_size"),
        (VOCABULARY, "pronunciation_vocab_size shape_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab"),
        (POSITIONS, "n_positions n_ctx max_seq_len"),
        (128, "intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"),
        (128, "mlp_only_intermediate_size d_ff dff dim_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim"),
        (128, "ffn_hidden_size feed_forward_size hidden_dim mlp_dim"),
        (64, "hidden_size d_model n_embd dim emb_dim embedding_dim embedding_size attention_hidden_size lru_width"),
        (64, "out_hidden_size pooler_hidden_size word_embed_proj_dim input_embedding_size output_embedding_size"),
        (64, "projection_dim prediction_head_size ple_embed_dim output_channels num_position_embeddings"),
        (64, "adapter_in_dim adapter_out_dim adapter_input_size projector_input_dim projector_output_dim d_latents"),
        (64, "hidden_size_global nemo_conv_channels ext_pw_out_channel depthwise_separable_out_channel"),
        (64, "output_proj_dims true_hidden_size intra_bottleneck_size"),
        (32, "base_channels codebook_size downsample_hidden_size"),
        (32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size shared_expert_intermediate_size"),
        (32, "shared_experts_intermediate_size moe_shared_expert_intermediate_size router_hidden_size"),
        (16, "head_dim d_kv d_head dim_head kv_channels attention_head_size swa_head_dim v_head_dim qk_head_dim"),
        (16, "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim"),
        (16, "q_lora_rank kv_lora_rank o_lora_rank hc_lowrank hidden_size_per_layer_input laurel_rank"),
        (16, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size mamba_dt_rank time_step_rank"),
        (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
        (4, "num_attention_heads num_heads n_head n_heads attention_heads swa_num_attention_heads num_kv_heads"),
        (4, "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"),
        (4, "linear_num_heads linear_num_value_heads index_n_heads index_num_heads indexer_n_heads"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
        (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts o_groups"),
        (2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads"),
        (1, "n_group n_groups num_expert_group topk_group first_k_dense_replace"),
    ]
    for name in names.split()
}

# What the rules in `_shrink` cannot know, by the model type of a config or of a sub-config.
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}  # Their product must be twice the hidden size.
HYBRID = ["linear_attention", "full_attention"] * 2
GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
ROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3]}  # Sums to half a head.
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
OVERRIDES: dict[str, dict] = {
    # The default leaves out something that the model needs.
    "bert-generation": {"is_decoder": True},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": 319, "<|extra_200|>": 318, "<|visual token 000000|>": 317}},
    "funnel": {"architectures": ["FunnelModel"], "block_sizes": [1, 1], "block_repeats": [1, 1]},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}, "audio_config": {}},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "phi4_multimodal": {"eos_token_id": [0]},  # It takes a bare 0 for unset.
    "qwen4_exp_text": INDEXER | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
    "t5gemma": {"is_encoder_decoder": False},
    "xmod": {"default_language": "en_XX"},
    # The sorts of layer come from indices or periods, or the default has only one sort.
    "bamba": MAMBA | {"attn_layer_indices": [1, 3]},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "gemma3n_text": GEMMA | {"intermediate_size": 128},
    "gemma4_text": GEMMA | {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MAMBA | {"layer_types": HYBRID},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},  # It multiplies the depth by its cycles.
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2},  # Each has two attention layers.
    "mllama_text_model": {"cross_attention_layers": [2]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128, "image_size": 56},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2}  # It ties one hybrid layer to another.
    | {"attention_hidden_size": None, "attention_head_dim": None},
    # Sizes that must agree with others, or whose names mean something else in other types.
    "blenderbot": {"decoder_layers": 2},  # Its cache has as many layers as the encoder.
    "dots3_note_text": {"head_dim": 16, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
    | {f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "head_dim", "v_head_dim")}
    | {"swa_qk_nope_head_dim": 8},
    "llama4_vision_model": {"intermediate_size": 256, "vision_output_dim": 64},
    "mamba2": {"num_heads": 8},
    "mistral3": {"image_token_index": VOCABULARY - 1},  # Its default, 10, would turn up in text.
    "perceiver": {"num_blocks": 1, "num_self_attends_per_block": 2},
    "qwen2_5_vl_text": {"rope_parameters": ROPE},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"]},  # Axial ones train at one length only.
    # With a cache, BLT's forward pass and xLSTM's backward pass fail in transformers itself.
    "blt": {"use_cache": False},
    "xlstm": {"use_cache": False, "qk_dim_factor": 1.0},  # Only its cache rounds the key width up to 64.
}


def _layers_to_keep(lists: list) -> list[int]:
    """Pick layers so that every value of every per-layer list survives, as far as there is room."""
    keep = {0}
    for values in sorted(lists, key=lambda values: len(set(map(str, values)))):
        for index, value in enumerate(values):
            if len(keep) < LAYERS and value not in [values[kept] for kept in keep]:
                keep.add(index)
    spare = [index for index in range(LAYERS) if index not in keep]
    return sorted([*keep, *spare[: LAYERS - len(keep)]])


def _shrink(config: PreTrainedConfig, extra: dict | None = None) -> PreTrainedConfig:
    """Construct the config anew from smaller settings, so that it validates them and derives the rest."""
    # A field may be stored under an alias, and getattr refuses one that varies by layer.
    stored = {field.name: config.attribute_map.get(field.name, field.name) for field in dataclasses.fields(config)}
    old = {name: vars(config)[key] for name, key in stored.items() if key in vars(config)}
    overrides = copy.deepcopy({**OVERRIDES.get(config.model_type, {}), **(extra or {})})
    new = copy.deepcopy(old)
    for name, value in old.items():
        if isinstance(value, PreTrainedConfig):
            new[name] = _shrink(value, overrides.pop(name, None))
        elif name in config.sub_configs and name in overrides:  # A tower that the default goes without.
            new[name] = _shrink(config.sub_configs[name](), overrides.pop(name))
        elif name in SPECIAL_IDS:
            new[name] = SPECIAL_IDS[name]
        elif name == "max_position_embeddings" and type(value) is int:
            new[name] = POSITIONS
        elif type(value) is float and ("drop" in name or "jitter" in name):
            new[name] = 0.0
        elif type(value) is int and name in CAPS:
            new[name] = min(value, CAPS[name])
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= VOCABULARY:
            new[name] = VOCABULARY - 1 - sorted(key for key in old if "_token_i" in key).index(name)
    if "vocab_size" in old:
        new |= {"vocab_size": VOCABULARY, **SPECIAL_IDS}
    # Some attention classes assume that keys have as many heads as queries unless the default says otherwise.
    if old.get("num_key_value_heads") and old["num_key_value_heads"] == old.get("num_attention_heads"):
        new["num_key_value_heads"] = new["num_attention_heads"]
    # Latent attention keeps its rotary width in head_dim.
    if old.get("head_dim") and old["head_dim"] == old.get("qk_rope_head_dim"):
        new["head_dim"] = new["qk_rope_head_dim"]
    depth = next((old[name] for name in DEPTHS.split() if type(old.get(name)) is int), 0)
    lists = {name: value for name, value in old.items() if isinstance(value, list | tuple) and len(value) == depth}
    if depth > LAYERS:
        keep = _layers_to_keep(list(lists.values()))
        new |= {name: [values[index] for index in keep] for name, values in lists.items()}
    return type(config)(**new | overrides)


def _auto_class(kind: str) -> type:
    if kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    if TYPES[kind] == "causal":
        return transformers.AutoModelForCausalLM
    if kind in auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def build(kind: str) -> PreTrainedModel:
    """Build a tiny fp32 model in eval mode, with the same weights on every call."""
    config, auto_class = _shrink(CONFIG_MAPPING[kind]()), _auto_class(kind)
    with torch.random.fork_rng(devices=[]):
        # One size that CAPS does not name can mean gigabytes, so count before allocating.
        with torch.device("meta"):
            weights = auto_class.from_config(copy.deepcopy(config)).num_parameters()
        if weights > MAX_WEIGHTS:
            raise ValueError(f"{kind} still has {weights:,} weights after shrinking")
        torch.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32)
        for weight in model.parameters():
            if weight.ndim > 1 and not weight.any():  # A matrix that starts at zero hides whatever feeds it.
                torch.nn.init.normal_(weight, std=0.02)
    return model.eval()


def _output(model: PreTrainedModel) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # Hashed attention draws random numbers in eval mode too.
        return model(input_ids=torch.arange(10, 42).view(2, 16))[0]


def runs(kind: str) -> str | None:
    """Say why transformers cannot build, run, differentiate or reload this type on text alone; None if it can."""
    step = "build"
    try:
        model = build(kind)
        step = "forward"
        output = _output(model)
        if not output.isfinite().all():
            return "forward: outputs are not finite"
        step = "reload"
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            if not torch.allclose(_output(_auto_class(kind).from_pretrained(folder)), output, atol=1e-5):
                return "reload: outputs differ"
        step = "backward"
        _output(model.train()).square().mean().backward()  # Reformer and RWKV cannot in eval mode.
        if not all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None):
            return "backward: gradients are not finite"
    except Exception as error:
        return f"{step}: {type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return None
