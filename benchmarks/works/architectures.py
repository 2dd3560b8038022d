"""The GRPO and DPO steps on random models that have a published model's layers, but fewer of them.

They have SmolLM2's tokenizer and vocabulary, so that the output layer does not outweigh those few layers.
"""

from functools import partial
from pathlib import Path
from typing import Any

from harness import SMOL, Work
from works.preferences import PAIRS, Policy, dpo_work, peer_dpo
from works.rollouts import grpo_work

VOCABULARY = 49152
SLIDING, FULL = "sliding_attention", "full_attention"
CONFIGS: dict[str, dict[str, Any]] = {
    # Qwen3.5-0.8B has these four layers six times.
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", FULL],
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    # LFM2-700M has 10 convolutions and 6 attention layers.
    "lfm2": {
        "model_type": "lfm2",
        "layer_types": ["conv", "conv", FULL, "conv", FULL],
        "hidden_size": 1536,
        "intermediate_size": 10240,  # The model makes 6,912 of it.
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
    },
    # gpt-oss-20b has these two layers twelve times. The config's defaults are its other sizes.
    "gpt-oss": {"model_type": "gpt_oss", "layer_types": [SLIDING, FULL], "num_local_experts": 32},
    # Gemma 4 E2B has 28 sliding and 7 full layers, and the last 20 read earlier layers' keys and values.
    # Here too a full layer must make them, and the last layer must be full.
    "gemma4": {
        "model_type": "gemma4_text",
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 3,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "num_key_value_heads": 1,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 30.0,
    },
}


def save_random_model(name: str, data: Path, scratch: Path, steps: int) -> None:
    """It has the tokenizer's end token, which either side draws about once in 49,152 tokens."""
    if (scratch.parent / name).exists():
        return
    import transformers

    tokenizer, sizes = transformers.AutoTokenizer.from_pretrained(SMOL), CONFIGS[name]
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        **sizes, **tokens, num_hidden_layers=len(sizes["layer_types"]), vocab_size=VOCABULARY
    )
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype="float32").save_pretrained(scratch / name)
    tokenizer.save_pretrained(scratch / name)
    (scratch / name).rename(scratch.parent / name)


def works_of(policy: Policy, suffix: str = "") -> dict[str, Work]:
    name, prepare = policy.name + suffix, partial(save_random_model, policy.name)
    grpo = grpo_work(f"a GRPO step of {name}", policy, prepare=prepare)
    dpo_peers = {"TRL, one pair at a time with accumulation": partial(peer_dpo, policy, PAIRS)}
    if policy.adapted_experts:
        # PEFT merges the experts' weights in every pass: for each token that TRL samples, and for each micro-batch.
        # So samples are short, and larger micro-batches are quicker. A whole batch does not fit in 24 GB.
        grpo = grpo_work(f"a GRPO step of {name}, with samples of 16 tokens", policy, 16, prepare)
        grpo = grpo._replace(peers=dict(list(grpo.peers.items())[:1]))
        dpo_peers["TRL, two pairs at a time"] = partial(peer_dpo, policy, PAIRS // 2)
    return {f"grpo-{name}": grpo, f"dpo-{name}": dpo_work(f"a DPO step of {name}", policy, dpo_peers, prepare)}


WORKS = (
    works_of(Policy("qwen3.5"))
    | works_of(Policy("lfm2"))
    | works_of(Policy("gemma4"))
    | works_of(Policy("gpt-oss", ("experts.gate_up_proj", "experts.down_proj")))
    | works_of(Policy("gpt-oss", experts_implementation="eager"), "-attention")
)
