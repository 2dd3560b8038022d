"""The sampler's interface, and how the local one schedules its requests."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.core.tokens import Tokens, sequence_for_targets
from regraft.generation.decoders import decoder
from regraft.generation.local import TOKENS_PER_ROUND
from regraft.generation.sampler import Until
from regraft.generation.settings import Decoding

from runs import close
from servers import watched_samplers

LM = {"auto": AutoModelForCausalLM}


def request_for(model, prompt, tokens):
    [request] = model.requests(model.dialogues.prompts([prompt]), Decoding(max_new_tokens=tokens), [(0,)])
    request.should_stop = lambda sample: False
    return request


def watch_cache(model):
    """The rows and the cache's size in tokens, at each step."""
    seen = []
    model.new_sampler = watched_samplers(model, lambda d: seen.append((len(d.rows), d.cache.slots * d.cache.width)))
    return seen


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_request_joins_between_rounds_and_its_future_is_resolved_when_it_ends(backbone, kind):
    model = regraft.load(backbone(kind, **LM))
    prompts = [("the owl is", 40), ("a cat", 3)]
    alone = [model.new_sampler().sample([request_for(model, *prompt)])[0].ids for prompt in prompts]
    long, short = (request_for(model, *prompt) for prompt in prompts)
    with model.new_sampler() as sampler:
        first = sampler.submit(long)
        sampler.step()
        second = sampler.submit(short)
        sampler.step()
        assert (first.done(), second.done(), len(long.sample.ids)) == (False, True, 2 * TOKENS_PER_ROUND)
        assert [first.result().ids, second.result().ids] == alone


def test_after_update_weights_a_running_request_goes_on_as_a_new_one_would(backbone):
    model = regraft.load(backbone("llama", **LM, initializer_range=0.3))
    [unchanged] = model.new_sampler().sample([request_for(model, "owl", 24)])
    requests = [request_for(model, "owl", 24) for _ in range(4)]  # Enough for the layers to be fused.
    with model.new_sampler() as sampler:
        futures = list(map(sampler.submit, requests))
        sampler.step()
        rest = request_for(model, "owl", 24 - TOKENS_PER_ROUND)
        rest.prompt = requests[0].tokens
        with torch.no_grad():
            model.backbone.network.model.layers[0].self_attn.v_proj.weight.neg_()
        sampler.update_weights()
        ids = futures[0].result().ids
    assert ids[TOKENS_PER_ROUND:] == model.new_sampler().sample([rest])[0].ids != unchanged.ids[TOKENS_PER_ROUND:]


def test_a_request_that_is_cancelled_in_the_queue_is_never_computed(backbone):
    model = regraft.load(backbone("llama", **LM), max_tokens=1)  # The cache has room for one row.
    running, queued = (request_for(model, prompt, 12) for prompt in ("owl", "cat"))
    with model.new_sampler() as sampler:
        futures = [sampler.submit(running), sampler.submit(queued)]
        sampler.step(Until.NEXT_TOKEN)
        queued.cancelled = True
        assert [len(future.result().ids) for future in futures] == [12, 0]


def test_a_conversation_keeps_its_kv_cache_until_it_is_ended(backbone):
    model, computed = regraft.load(backbone("llama", **LM)), []
    with model.new_sampler() as sampler:
        for turn in range(3):
            if turn == 2:
                sampler.end_conversation(0)
            request, before = request_for(model, "the owl is in the barn", 1), model.engine.tokens
            request.conversation = 0
            sampler.submit(request).result()
            computed.append(model.engine.tokens - before)
    assert computed == [len(request.prompt), 1, len(request.prompt)]


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "falcon_h1", "mamba", "gemma4_text"])
def test_a_later_turn_goes_on_from_its_state_unless_the_turns_before_it_have_changed(backbone, kind):
    model = regraft.load(backbone(kind, **LM))
    firsts = [request_for(model, prompt, 5) for prompt in ("the owl is", "the owl is in the barn", "the owl")]
    seconds = [request_for(model, "owl", 6) for _ in firsts]
    with model.new_sampler() as sampler:
        for number, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
            first.conversation = second.conversation = number
        for future in list(map(sampler.submit, firsts)):
            future.result()
        kept, rewritten = [first.tokens.ids for first in firsts[:2]], (*firsts[2].tokens.ids[:-3], 7, 8, 9, 10)
        for second, ids in zip(seconds, [(*kept[0], 7, 8), kept[1], rewritten], strict=True):
            second.prompt = Tokens(ids)
        before = model.engine.tokens
        samples = [future.result() for future in list(map(sampler.submit, seconds))]
    prefilled = model.engine.tokens - before - 3 * 5
    assert prefilled == 3 + 1 + (4 if kind == "gemma4_text" else len(rewritten))
    for second, sample in zip(seconds, samples, strict=True):
        ids = second.tokens.ids
        close(model([sequence_for_targets(ids, range(len(ids) - 6, len(ids)))])[0].detach(), sample.full_logprobs)


def test_layers_that_share_keys_and_values_share_their_cache(backbone):
    model, caches = regraft.load(backbone("gemma4_text", **LM)), []
    model.new_sampler = watched_samplers(model, lambda decoder: caches.append(sorted(decoder.cache.layers)))
    model.generate(["owl"], max_new_tokens=2)
    assert caches[0] == [0, 1]


def test_rows_with_no_limit_share_a_batch_and_the_cache_is_only_as_large_as_they_need(backbone):
    model = regraft.load(backbone("llama", **LM, max_position_embeddings=1 << 17, eos_token_id=list(range(0, 320, 8))))
    seen = watch_cache(model)
    model.generate([f"owl {number}" for number in range(32)], temperature=1, seed=0)
    assert seen[0][0] == 32 and max(size for _, size in seen) < 32 * (decoder.CACHE_GROWTH + 10)


@pytest.mark.parametrize("until", Until)
def test_rows_that_outgrow_the_cache_take_turns_and_write_what_they_would_have(backbone, monkeypatch, until):
    folder = backbone("llama", **LM, max_position_embeddings=64)
    prompts, decoding, seeds = ["owl", "the cat is", "owl", "a"], Decoding(temperature=1), [(i,) for i in range(4)]
    expected = [completion.sample.ids for completion in regraft.load(folder).complete(prompts, decoding, seeds)]
    model = regraft.load(folder, max_tokens=6)
    monkeypatch.setattr(decoder, "CACHE_GROWTH", 8)
    seen, requests = watch_cache(model), model.requests(model.dialogues.prompts(prompts), decoding, seeds)
    with model.new_sampler() as sampler:
        futures = list(map(sampler.submit, requests))
        while not sampler.is_idle:
            sampler.step(until)
    assert [future.result().ids for future in futures] == expected
    assert seen[0][0] == 4 and max(size for _, size in seen) <= 6 * decoder.CACHED_PER_TRAINED + 8
    assert sum(map(len, expected)) > 200


@pytest.mark.parametrize("engine", [{}, {"engine": "padded"}])
def test_rows_share_a_batch_on_each_side_of_longropes_switch_and_go_on_as_in_transformers(backbone, engine):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    sizes = {"max_position_embeddings": 48, "original_max_position_embeddings": 32, "sliding_window": None}
    folder = backbone("phi3", **LM, **sizes, rope_parameters=rope | {"original_max_position_embeddings": 32})
    model, plain = regraft.load(folder, **engine), AutoModelForCausalLM.from_pretrained(folder)
    seen = []
    model.new_sampler = watched_samplers(model, lambda decoder: seen.append([row.length for row in decoder.rows]))
    for _, completion in model.completions(["owl", "the cat is"]):
        ids = list(completion.prompt.ids)
        while len(ids) < 48:
            ids.append(int(plain(torch.tensor([ids])).logits[0, -1].argmax()))
        assert [*completion.prompt.ids, *completion.sample.ids] == ids
    assert len(seen[0]) == 2 and seen[-1] == [47, 47]
