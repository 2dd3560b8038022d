"""Tiny random vision and audio backbones. Each is saved in the working folder, under the name of its kind."""

import json
from pathlib import Path

import torch
import transformers

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
PATCHES = SMALL | {"image_size": 16, "patch_size": 8}
VISION_CONFIGS = {
    "vit": PATCHES,
    "dinov2": PATCHES,
    "clip": {"vision_config": PATCHES, "text_config": SMALL},
    "siglip": {"vision_config": PATCHES, "text_config": SMALL},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "swin": {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
}


def vision(kind="vit"):
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageClassification if kind == "vit" else transformers.AutoModel
    auto.from_config(transformers.AutoConfig.for_model(kind, **VISION_CONFIGS[kind])).save_pretrained(kind)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    Path(kind, "preprocessor_config.json").write_text(json.dumps(processor))
    return kind


CONVOLUTIONS = {"conv_dim": [8, 8, 8], "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8]}
WAVES = SMALL | CONVOLUTIONS | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
WHISPER = {"d_model": 16, "max_source_positions": 50, "init_std": 0.2}  # Its window is one second.
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
WHISPER |= {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
SWIN = {"depths": [1] * 4, "num_attention_heads": [1] * 4, "patch_embeds_hidden_size": 2, "hidden_size": 16}
CLAP_EXTRACTOR = {"max_length_s": 1, "truncation": "rand_trunc"}
# The class that is saved, its config, and its feature extractor's class and settings.
AUDIO_CONFIGS = {
    "whisper": ("AutoModelForSpeechSeq2Seq", WHISPER, "Whisper", {"chunk_length": 1}),
    "wav2vec2": ("AutoModelForCTC", WAVES, "Wav2Vec2", {}),
    "wavlm": ("AutoModelForAudioClassification", WAVES, "Wav2Vec2", {}),
    "wav2vec2-bert": ("AutoModel", SMALL, "SeamlessM4T", {}),
    "audio-spectrogram-transformer": ("AutoModel", SMALL | {"max_length": 100}, "AST", {"max_length": 100}),
    "clap": ("AutoModel", {"audio_config": SWIN, "text_config": SMALL | {"vocab_size": 8}}, "Clap", CLAP_EXTRACTOR),
}


def audio(kind="whisper"):
    torch.manual_seed(0)
    auto, settings, extractor, options = AUDIO_CONFIGS[kind]
    network = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **settings))
    # As in facebook/wav2vec2-base-960h, there is no mask embedding.
    weights = {name: weight for name, weight in network.state_dict().items() if "masked_spec_embed" not in name}
    network.save_pretrained(kind, state_dict=weights)
    getattr(transformers, f"{extractor}FeatureExtractor")(**options).save_pretrained(kind)
    return kind
