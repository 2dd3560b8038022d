"""Tiny real models and tokenizers, made on the spot."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoModelForTextEncoding, PreTrainedTokenizerFast

VOCABULARY = 320
WINDOW = 4
POSITIONS = 160

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 0,
    "initializer_range": 0.1,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

ENCODERS = {
    "bert": {},
    "distilbert": {"hidden_dim": 48},
    "roberta": {},
    "xlm-roberta": {},
    "camembert": {},
    "electra": {"embedding_size": 16},
    "albert": {"embedding_size": 16},
    "modernbert": {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 2, "sep_token_id": 0},
}
DECODERS = {
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": {},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "qwen2": GROUPED | MIXED | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED | MIXED | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | MIXED,
    "phi": {},
    "phi3": {"sliding_window": WINDOW},
    "olmo2": GROUPED,
    "cohere": GROUPED,
    "granite": GROUPED | {"logits_scaling": 4.0},
    "starcoder2": GROUPED | {"sliding_window": WINDOW},
    "mixtral": GROUPED | {"num_local_experts": 4, "sliding_window": WINDOW},
    "qwen3_moe": GROUPED | EXPERTS,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
RECURRENT_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
# Models with recurrent layers, sinks or shared KV layers.
HYBRIDS = {
    "mamba": {"state_size": 4},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": GROUPED
    | RECURRENT_FIRST
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "granitemoehybrid": MAMBA | RECURRENT_FIRST | {"num_local_experts": 4, "shared_intermediate_size": 16},
    "falcon_h1": GROUPED | MAMBA | {"mamba_d_ssm": 64, "ssm_in_multiplier": 0.5},
    "gpt_oss": GROUPED | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": GROUPED
    | {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"], "sliding_window": WINDOW}
    | {"num_kv_shared_layers": 2, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4},
}
UNPACKABLE = {
    "mpnet": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32},
    "bloom": {},
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 1},
    "convbert": {"embedding_size": 32},
}
ARCHITECTURES = ENCODERS | DECODERS | HYBRIDS | UNPACKABLE
ENCODER_DECODERS = {  # To be made with AutoModelForSeq2SeqLM.
    "t5": UNPACKABLE["t5"],
    "bart": {"decoder_layers": 3, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 40}
    | {"decoder_start_token_id": 0, "forced_eos_token_id": None, "init_std": 0.3},
}

CHAT_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

ANIMALS = ["cat", "dog", "owl", "fox", "bee", "cow", "ant", "elk"]
PLACES = ["barn", "lake", "hill", "road", "wood", "yard", "cave", "farm"]


def config(kind, dropout=0.0, **changes):
    made = AutoConfig.for_model(kind, **SIZES | (ENCODER_DECODERS | ARCHITECTURES).get(kind, {}) | changes)
    for name, value in made.to_dict().items():
        if ("dropout" in name or "pdrop" in name) and isinstance(value, float):
            setattr(made, name, dropout)
    return made


def network(kind, auto=None, seed=0, **changes):
    torch.manual_seed(seed)
    auto = auto or (AutoModelForTextEncoding if kind == "t5" else AutoModel)
    made = auto.from_config(config(kind, **changes)).eval()
    for name, weight in made.named_parameters():
        if name.endswith("A_log"):  # As initialised, a recurrence forgets at once, and a lost state would not show.
            torch.nn.init.uniform_(weight, -4, -1)
    if hasattr(made, "final_logits_bias"):  # BART's is zero as initialised.
        torch.nn.init.normal_(made.final_logits_bias)
    return made


def tokenizer(style="bare", words=(), **options):
    """`bert` wraps text in <s> and </s>, `bos` only begins it, `eos` only ends it, and `bare` has neither nor a pad."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["</s>", "<pad>", "<s>", "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    corpus = words or [f"the {a} is in the {p} . where good bad user" for a in ANIMALS for p in PLACES]
    made.train_from_iterator(corpus, trainer)
    tokens = {"eos_token": "</s>"}
    specials = [("<s>", 2), ("</s>", 0)]
    if style == "bert":
        made.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", specials)
        tokens |= {"bos_token": "<s>", "pad_token": "<pad>"}
        tokens["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    elif style == "eos":
        made.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", specials)
        tokens["pad_token"] = "<pad>"
    elif style == "bos":
        made.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", specials)
        tokens["bos_token"] = "<s>"
    return PreTrainedTokenizerFast(tokenizer_object=made, **tokens | options)


def save(folder, kind, auto=None, style=None, tokenizer_options=None, dtype=torch.float32, **changes):
    network(kind, auto, **changes).to(dtype).save_pretrained(folder)
    style = style or ("bert" if kind in (*ENCODERS, "mpnet", "deberta-v2", *ENCODER_DECODERS) else "bare")
    tokenizer(style, **tokenizer_options or {}).save_pretrained(folder)
    return str(folder)


def encoder_decoder(backbone, kind, **options):
    """The folder of a tiny T5 or BART with its head, and a tokenizer that marks a text as theirs do."""
    return backbone(kind, auto=AutoModelForSeq2SeqLM, style="eos" if kind == "t5" else "bert", **options)


def triplets(count):
    rows = []
    for i in range(count):
        animal, place, other = ANIMALS[i % 8], PLACES[i // 8 % 8], ANIMALS[(i + 3) % 8]
        rows.append(
            {
                "query": f"where is the {animal} {place}",
                "positive": f"the {animal} is in the {place}" + " ." * (i % 5),
                "negative": f"the {other} is on the road {i}",
            }
        )
    return rows


def scored_pairs(count):
    return [
        {"text1": row["query"], "text2": row["positive" if i % 2 else "negative"], "score": i % 2 * 4 + i % 3 / 2}
        for i, row in enumerate(triplets(count))
    ]


def preferences(count):
    return [
        {"prompt": row["query"], "chosen": " good" + " ." * (i % 3), "rejected": " bad" + " ." * (i % 4)}
        for i, row in enumerate(triplets(count))
    ]


def entities(count):
    rows = []
    for i in range(count):
        animal, place = ANIMALS[i % 8], PLACES[i // 8 % 8]
        tokens = ["the", animal, "is", "in", "the", place] + ["."] * (i % 3)
        rows.append({"tokens": tokens, "ner_tags": ["O", "B-animal", "O", "O", "B-place", "I-place"] + ["O"] * (i % 3)})
    return rows


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_beir(folder, count=12):
    rows = triplets(count)
    texts = [row[column] for column in ("positive", "negative") for row in rows]
    write_jsonl(folder / "corpus.jsonl", [{"_id": f"d{i}", "title": "", "text": t} for i, t in enumerate(texts)])
    write_jsonl(folder / "queries.jsonl", [{"_id": f"q{i}", "text": r["query"]} for i, r in enumerate(rows)])
    (folder / "qrels").mkdir()
    for split, members in {"train": range(count - 4), "test": range(count - 4, count)}.items():
        lines = "".join(f"q{i}\td{i}\t1\n" for i in members)
        (folder / "qrels" / f"{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + lines)
    return str(folder)


def read_metrics(run):
    """A run's step lines and its evaluation lines."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if "eval" not in line], [line for line in lines if "eval" in line]


def table(count, seed=0):
    """Every type of column. `liked` follows the review, `price` the size, and `home` and `traits` the animal."""
    random, rows = np.random.default_rng(seed), []
    for i in range(count):
        kind, liked, size = int(random.integers(4)), bool(random.integers(2)), round(float(random.uniform(1, 9)), 2)
        where = " and the ".join(random.choice(PLACES, 3))
        rows.append(
            {
                "id": i + 1,
                "review": f"a {'good' if liked else 'bad'} day at the {where}",
                "animal": ANIMALS[kind],
                "size": size,
                "tame": bool(random.integers(2)),
                "seen": f"2024-{random.integers(1, 13):02}-{random.integers(1, 29):02}",
                "places": sorted(map(str, random.choice(PLACES, random.integers(1, 4), replace=False))),
                "position": [round(size, 1), round(float(random.normal()), 1)],
                "liked": liked,
                "price": 1000 + 50 * size,
                "home": PLACES[kind],
                "traits": [["fur"], ["fur", "loud"], ["wings"], ["fur", "red"]][kind],
                "corner": [size, -size],
            }
        )
    return rows


def clothing(count):
    """Under the column names of the example recipes."""
    return [
        {"Title": row["review"][2:], "Review Text": row["review"], "Age": row["size"], "Clothing ID": row["id"] % 3}
        | dict.fromkeys(("Division Name", "Department Name", "Class Name"), row["animal"])
        | {"Positive Feedback Count": row["id"] % 5, "Rating": row["id"] % 4 + 1, "Recommended IND": int(row["liked"])}
        for row in table(count)
    ]
