"""Sampling off the packed path, against transformers on each prompt alone."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

import regraft
from regraft.core.tokens import Tokens
from regraft.engine.cpu.linear import can_prepack
from regraft.engine.engine import Engine
from regraft.engine.logits.logprobs import LanguageHead
from regraft.generation.decoders import decoder
from regraft.generation.local import LocalSampler
from regraft.generation.sampler import Until
from regraft.generation.sampling import SampleRequest, SamplingParams
from regraft.models.loading.network import trunk_of

import tiny
from runs import close

LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
CHANGES = {
    "t5": {"num_decoder_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": tiny.WINDOW},
    "llama4_text": tiny.GROUPED
    | {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0], "use_qk_norm": False}
    | {"attention_chunk_size": tiny.WINDOW, "floor_scale": 19, "attn_scale": 2.0},
    "deepseek_v32": LATENT | {"num_key_value_heads": 4, "index_topk": 4, "index_head_dim": 16},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": tiny.WINDOW},
}
# For each kind: what its cache is found to support.
SUPPORT = {
    "bloom": "batches merges pads resumes",
    "gpt_neo": "batches merges pads resumes",
    "llama4_text": "batches merges pads resumes",
    "deepseek_v32": "batches merges pads resumes",
    "mistral": "batches merges pads resumes",
    "lfm2": "batches merges pads resumes",
    "mamba": "batches merges pads",
    "recurrent_gemma": "batches merges",
    "rwkv": "resumes",
    "openai-gpt": "",
    "t5": "batches merges pads resumes",
    "bart": "batches merges resumes",
}
START = (2,)  # An encoder-decoder's decoder begins with it.


def head_of(kind, **options):
    """The kinds that could be packed are run as with engine=padded."""
    auto = AutoModelForSeq2SeqLM if kind in tiny.ENCODER_DECODERS else AutoModelForCausalLM
    network = tiny.network(kind, auto, **CHANGES.get(kind, {}))
    force_padded = kind in tiny.DECODERS | tiny.HYBRIDS
    return LanguageHead(network, Engine(trunk_of(network), force_padded=force_padded, check_gradients=False, **options))


def ids_of(length, seed=0):
    return tuple(np.random.default_rng(seed).integers(10, 300, length).tolist())


def request_for(head, ids, tokens, temperature=0.0, seed=0, conversation=None):
    prompt = Tokens(START, source=Tokens(ids)) if head.network.config.is_encoder_decoder else Tokens(ids)
    params = SamplingParams(temperature)
    return SampleRequest(prompt, tokens, (seed,), params, lambda sample: False, conversation=conversation)


def plain_arguments(tokens):
    ids = torch.tensor([(tokens.source or tokens).ids])
    targets = {"decoder_input_ids": torch.tensor([tokens.ids])} if tokens.source else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **targets}


@torch.no_grad()
def assert_as_alone(head, requests):
    for request in requests:
        logits = head.network(**plain_arguments(request.tokens), use_cache=False).logits[0]
        logprobs = logits[len(request.prompt) - 1 : -1].log_softmax(-1)
        close(request.sample.logprobs, logprobs.gather(1, torch.tensor(request.sample.ids)[:, None])[:, 0])


def watch_passes(head):
    """The shape of the tokens in each pass of the decoder stack."""
    shapes, stack = [], getattr(head.engine.trunk.network, "decoder", head.engine.trunk.network)
    stack.register_forward_pre_hook(lambda _, args, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True)
    return shapes


@pytest.mark.parametrize("kind", SUPPORT)
def test_rows_that_fork_join_leave_and_take_turns_write_what_generate_does_for_each_alone(kind):
    head, long = head_of(kind), ids_of(13)
    prompts = [(long, 7), (long[:7] + ids_of(2, 1), 9), (ids_of(1, 2), 10), (ids_of(9, 3), 3)]
    requests = [request_for(head, long, 4, conversation=0), *(request_for(head, *prompt) for prompt in prompts)]
    with LocalSampler(head) as sampler:
        futures = list(map(sampler.submit, requests))
        for step in range(5):
            if step == 2:
                requests.append(request_for(head, ids_of(17, 4), 4))
                futures.append(sampler.submit(requests[-1]))
            sampler.step(Until.NEXT_TOKEN)
        requests.append(request_for(head, (*long, *futures[0].sample.ids, 7, 8), 5, conversation=0))
        for future in [*futures, sampler.submit(requests[-1])]:
            future.result()
    support = sampler.decoder.support
    assert [name for name in ("batches", "merges", "pads", "resumes") if getattr(support, name)] == SUPPORT[
        kind
    ].split()
    assert_as_alone(head, requests)
    head.network.generation_config = GenerationConfig(decoder_start_token_id=START[0])
    for request in requests[-3:]:
        expected = head.network.generate(**plain_arguments(request.prompt), max_new_tokens=request.max_new_tokens)
        assert list(request.tokens.ids) == expected[0].tolist()


@pytest.mark.parametrize("kind", ["bloom", "t5"])
def test_linear_layers_compute_each_distinct_token_once_and_tokens_counts_them(kind):
    head, computed = head_of(kind), []
    LocalSampler(head).sample([])  # The trial is not counted.
    for name, layer in head.network.named_modules():
        if name.endswith(("h.0.mlp.dense_4h_to_h", "block.0.layer.0.SelfAttention.o")):
            layer.register_forward_pre_hook(lambda _, args: computed.append(args[0][..., 0].numel()))
    prompts, before = [ids_of(12), ids_of(12)[:8] + ids_of(2, 1), ids_of(7, 2)], head.engine.tokens
    requests = [request_for(head, ids, 3 + seed, 1.0, seed) for ids in prompts for seed in range(3)]
    LocalSampler(head).sample(requests)
    prefilled = 12 + 10 + 7 + 3 * len(START) if kind == "t5" else 12 + 2 + 7
    assert head.engine.tokens - before == sum(computed) == prefilled + 3 * (2 + 3 + 4)
    assert len({request.tokens for request in requests}) == 9
    assert_as_alone(head, requests)


@pytest.mark.parametrize("kind", ["gpt_neo", "bart"])
def test_a_late_request_shares_the_steps_of_a_running_one_and_padding_leaves_with_the_longest_row(kind):
    head = head_of(kind)
    with LocalSampler(head) as sampler:
        shapes, late = watch_passes(head), request_for(head, ids_of(3, 1), 9)
        sampler.submit(request_for(head, ids_of(20), 6))
        for step in range(6):
            if step == 3:
                sampler.submit(late)
            sampler.step(Until.NEXT_TOKEN)
        cache = sampler.decoder.cached[late].cohort.cache
    assert [rows for rows, _ in shapes] == [1, 1, 1, 1, 1, 2, 2, 1]
    assert cache.get_seq_length() == late.length
    if kind == "bart":
        assert cache.cross_attention_cache.get_seq_length() == 3


@pytest.mark.parametrize("kind", ["bloom", "lfm2"])
def test_a_later_turn_computes_only_its_new_tokens_unless_the_turns_before_it_have_changed(kind):
    head = head_of(kind)
    firsts = [request_for(head, ids_of(length, length), 4, conversation=length) for length in (3, 5, 8, 9)]
    with LocalSampler(head) as sampler:
        for future in list(map(sampler.submit, firsts)):
            future.result()
        turns = [first.tokens.ids for first in firsts]
        prompts = (*turns[0], 7, 8), (*turns[1], 9, 10), turns[2], (*turns[3][:-3], 7, 8, 9, 10)
        seconds = [request_for(head, p, 2, conversation=f.conversation) for p, f in zip(prompts, firsts, strict=True)]
        before = head.engine.tokens
        for future in list(map(sampler.submit, seconds)):
            future.result()
    assert head.engine.tokens - before == 3 + 3 + 1 + len(prompts[3]) + len(seconds)
    assert_as_alone(head, seconds)


@pytest.mark.parametrize("kind", ["bloom", "t5"])
def test_rows_that_outgrow_the_cache_take_turns_and_write_what_they_would_have(kind, monkeypatch):
    head, sizes = head_of(kind, max_tokens=12), []
    monkeypatch.setattr(decoder, "CACHE_GROWTH", 4)
    requests = [request_for(head, ids_of(length, length), 30, 1.0, seed) for seed, length in enumerate((2, 5, 2, 3))]
    with LocalSampler(head) as sampler:
        for request in requests:
            sampler.submit(request)
        while not sampler.is_idle:
            sampler.step(Until.NEXT_TOKEN)
            cohorts = {row.cohort for row in sampler.decoder.cached.values()}
            sizes += [(len(c.lengths), max(c.lengths) + max(c.source_lengths)) for c in cohorts]
    assert sizes[0][0] == 4 and max(rows * width for rows, width in sizes) <= sampler.decoder.capacity < 4 * 30
    assert_as_alone(head, requests)


@pytest.mark.skipif(not can_prepack(torch.device("cpu")), reason="Layers are fused on a CPU only with oneDNN.")
@pytest.mark.parametrize("kind", ["gpt_neo", "t5"])
def test_fused_layers_give_the_same_samples_and_run_once_in_a_later_prefill(kind, monkeypatch):
    head, matmuls, original = head_of(kind), [], decoder.prepacked_linear

    def counted_linear(*arguments):
        linear = original(*arguments)
        return lambda inputs: matmuls.append((id(linear), inputs.numel() // inputs.shape[-1])) or linear(inputs)

    monkeypatch.setattr(decoder, "prepacked_linear", counted_linear)
    head.engine.is_trained = True
    requests = [request_for(head, ids_of(length, length), 16) for length in (3, 4, 5, 6, 9, 11)]
    with LocalSampler(head) as sampler:
        for batch in (requests[:4], requests[4:]):
            futures = list(map(sampler.submit, batch))
            sampler.step()
        futures[-1].result()
    in_prefill = [linear for linear, tokens in matmuls if tokens == 9 + 11]
    assert len(in_prefill) == len(set(in_prefill)) > 0
    assert_as_alone(head, requests)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_rounding_alone_does_not_fail_the_trial(backbone, precision):
    with regraft.load(backbone("bloom", auto=AutoModelForCausalLM), precision=precision).new_sampler() as sampler:
        assert sampler.decoder.support.pads and sampler.decoder.support.resumes
