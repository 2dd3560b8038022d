"""Decoding beside llama.cpp, whose programs must be on the PATH. A step is 64 tokens a row, without the prefill."""

import json
import os
import re
import subprocess
import time
from functools import partial
from pathlib import Path
from zlib import crc32

from harness import SECONDS, SMOL, WARMUP, Result, Work, layer_weights

PROMPT_TOKENS, NEW_TOKENS = 64, 64
CHECK_PROMPT, CHECK_TOKENS = "Monday, Tuesday, Wednesday,", 8  # So plain that rounding to 8 bits changes no token.
GGUF_TYPES = {"fp32": "F32", "int8": "Q8_0"}
LLAMA_SETTINGS = {"flash attention": ["-fa", "on"], "plain attention": ["-fa", "off"]}


def our_decoding(precision: str, rows: int, data: Path, scratch: Path, steps: int) -> Result:
    """Unlike the peer's, these times include sampling each token."""
    import numpy as np

    import regraft
    from regraft.core.tokens import Tokens
    from regraft.generation.sampling import SampleRequest, SamplingParams

    regraft.tune_process()
    model, seconds = regraft.load(SMOL, device="cpu", precision=precision), []
    for step in range(WARMUP + steps):
        prompts, times = np.random.default_rng(step).integers(1000, 40_000, (rows, PROMPT_TOKENS)).tolist(), []
        requests = [
            SampleRequest(Tokens(tuple(ids)), NEW_TOKENS + 1, (step, row), SamplingParams(1.0), lambda sample: False)
            for row, ids in enumerate(prompts)
        ]
        requests[0].on_token = lambda times=times: times.append(time.perf_counter())
        with model.inference():
            model.new_sampler().sample(requests)
        seconds.append(times[-1] - times[0])
    [greedy] = model.generate([CHECK_PROMPT], max_new_tokens=CHECK_TOKENS)
    weights = layer_weights(model) + model.backbone.network.lm_head.weight.numel()
    passes, weight_bytes = steps * NEW_TOKENS, 4 if precision == "fp32" else 1
    return Result(seconds[WARMUP:], [crc32(greedy.encode())], bytes_read=passes * weights * weight_bytes)


def write_gguf(path: Path, precision: str) -> None:
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config, tokenizer = (
        json.loads(Path(hf_hub_download(SMOL, f"{n}.json")).read_bytes()) for n in ("config", "tokenizer")
    )
    writer, head_size = gguf.GGUFWriter(path, "llama"), config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get))
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(SMOL, "model.safetensors")).items():
        if re.search(r"[qk]_proj", name):  # llama.cpp rotates neighbours in a head, and transformers its two halves.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[GGUF_TYPES[precision] if weight.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(weight.float().numpy(), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_decoding(precision: str, rows: int, settings: list[str], data: Path, scratch: Path, steps: int) -> Result:
    path = scratch / "model.gguf"
    if not path.exists():
        write_gguf(path, precision)

    def run(program: str, *arguments: object) -> str:
        command = [program, "-m", str(path), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL).stdout

    sizes = "-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", rows, "-c", 2 * rows * (PROMPT_TOKENS + NEW_TOKENS)
    options, seconds = ("-t", len(os.sched_getaffinity(0)), "--output-format", "jsonl", *settings), list[float]()
    while len(seconds) < steps and sum(seconds) < SECONDS:  # Each run warms itself up.
        seconds.append(json.loads(re.findall(r"\{.*\}", run("llama-batched-bench", *sizes, *options))[0])["t_tg"])
    greedy = run("llama-simple", "-n", CHECK_TOKENS, CHECK_PROMPT).removeprefix(CHECK_PROMPT).removesuffix("\n")
    return Result(seconds, [crc32(greedy.encode())])


WORKS = {
    f"decode-{rows}-{precision}": Work(
        f"decoding {NEW_TOKENS} tokens in {precision}, {rows} at a time",
        "llama.cpp",
        partial(our_decoding, precision, rows),
        {
            f"llama.cpp, {name}": partial(llama_decoding, precision, rows, settings)
            for name, settings in LLAMA_SETTINGS.items()
        },
        "checksum of a greedy completion",
        0,
        compares_memory=False,
    )
    for rows in (1, 16)
    for precision in GGUF_TYPES
}
