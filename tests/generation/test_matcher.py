"""Replies that obey a JSON schema."""

import json
import socket
from pathlib import Path
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import regraft
from regraft.core.errors import DataError, RunError, SettingsError
from regraft.generation import matcher
from regraft.generation.decoders import decoder
from regraft.generation.settings import Decoding

import templates
import tiny
from servers import scripted


class Owner(BaseModel):
    name: str = Field(max_length=4)
    age: int = Field(ge=0, le=99)


class Pet(BaseModel):
    kind: Literal["cat", "owl"]
    owners: list[Owner] = Field(max_length=2)


ANIMAL = {"enum": ["cat", "owl"]}


@pytest.fixture
def model(backbone):
    return regraft.load(backbone("llama", auto=AutoModelForCausalLM, max_position_embeddings=1024), task="sft")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return regraft.load(templates.model_folder("qwen3", tmp_path_factory.mktemp("qwen3")), task="sft")


def test_each_sample_obeys_and_does_not_depend_on_its_batch(model, monkeypatch):
    prompts, options = ["the cat", tiny.chat("a"), *"bc"], {"schema": Pet, "temperature": 1, "seed": 0}
    texts = model.generate(prompts, **options)
    assert len({Pet.model_validate_json(text, extra="forbid").model_dump_json() for text in texts}) > 1
    assert model.generate(prompts[2:3], **options) == texts[2:3]
    monkeypatch.setattr(decoder, "CACHE_GROWTH", 7)  # Rows are now preempted.
    monkeypatch.setattr(decoder.Decoder, "capacity", 100)
    assert model.generate(prompts, **options) == texts


def test_a_discriminated_union_gets_its_tag(model):
    class Cat(BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(BaseModel):
        kind: Literal["dog"] = "dog"

    class Home(BaseModel):
        pet: Cat | Dog = Field(discriminator="kind")

    texts = model.generate(["a"] * 12, schema=Home, temperature=100, seed=0, max_new_tokens=200)
    assert {Home.model_validate_json(text).pet.kind for text in texts} == {"cat", "dog"}


def test_logprobs_are_of_the_allowed_tokens_and_full_ones_of_all(model):
    [(_, completion)] = model.completions(["the"], schema=ANIMAL, temperature=0.7, seed=1)
    sample, prompt = completion.sample, completion.prompt.ids
    logits = (
        AutoModelForCausalLM.from_pretrained(model.source.name)(torch.tensor([[*prompt, *sample.ids]])).logits[
            0, len(prompt) - 1 : -1
        ]
        / 0.7
    )
    assert sample.full_logprobs == pytest.approx(
        logits.log_softmax(-1)[range(len(logits)), sample.ids].tolist(), abs=1e-4
    )
    decoding = Decoding.parse({"schema": ANIMAL})
    [again] = model.requests([completion.prompt], decoding, [(0,)], grammars=model.grammars(["the"], decoding))
    for row, token, logprob in zip(logits, sample.ids, sample.logprobs, strict=True):
        assert logprob == pytest.approx((row[token] - row[again.matcher.allowed()].logsumexp(0)).item(), abs=1e-4)
        again.add_token(token, 0, 0, 0)
    assert sample.ended and sample.logprobs[-1] == 0  # Only the end token can follow.


def test_a_thought_comes_before_the_json_unless_it_is_off(thinker):
    chat, text = tiny.chat("Which?"), '<think>\nNot a {dog}.\n</think>\n\n"owl"<|im_end|>'
    with scripted(thinker, text):
        assert thinker.chat([chat], schema=ANIMAL) == [templates.reply('"owl"', reasoning_content="Not a {dog}.")]
        [plain] = thinker.generate([chat], schema=ANIMAL, chat_template_kwargs={"enable_thinking": False})
    assert json.loads(plain) in ANIMAL["enum"]


def test_whitespace_is_bounded_and_padding_is_never_sampled(thinker):
    tokenizer = thinker.backbone.tokenizer
    bias = dict.fromkeys([*tokenizer.encode(" \n\t"), len(tokenizer) + 3, tokenizer.bos_token_id], 100)
    [text] = thinker.generate(["a"], schema={"type": "array", "maxItems": 0}, logit_bias=bias, max_new_tokens=50)
    assert json.loads(text) == []


def test_a_reply_that_is_cut_is_not_finished(model):
    for limit in ({"stop": "t"}, {"stop": 't"'}, {"max_new_tokens": 2}):
        [(_, completion)] = model.completions(["a"], schema={"const": "a cat"}, **limit)
        assert completion.sample.finish_reason == "length"


def test_a_row_that_comes_to_a_dead_end_ends_alone(model, monkeypatch, caplog):
    decoding, tokenizer = Decoding(max_new_tokens=20), model.backbone.tokenizer
    monkeypatch.setattr(type(model), "suppressed_tokens", tuple(tokenizer.encode("Z")))
    grammars, prompts = ['start: "aZ"', 'start: "ab"', None], model.dialogues.prompts(["a"] * 3)
    stuck, done, free = model.new_sampler().sample(model.requests(prompts, decoding, [(0,)] * 3, grammars=grammars))
    assert (stuck.ended, done.ended, len(free.ids)) == (False, True, 20) and "left unfinished" in caplog.text
    with pytest.raises(SettingsError, match="no token that could begin"):
        model.requests(prompts[:1], decoding, [(0,)], grammars=['start: " "? "Z"'])


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_obeys_too(backbone, kind):
    model = regraft.load(tiny.encoder_decoder(backbone, kind), task="sft")
    assert {json.loads(text) for text in model.generate(["a"] * 8, schema=ANIMAL, temperature=9, seed=0)} == {
        "cat",
        "owl",
    }


def test_sentencepiece_without_bytes_is_read():
    pieces = ["</s>", "<unk>", "\u2581", '\u2581"', '"', "\u2581cat", "c", "a", "t"]
    made = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 1))
    made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=made, eos_token="</s>", unk_token="<unk>")
    row = matcher.Vocabulary(tokenizer, len(pieces), (0,), ()).matcher('start: " \\" cat\\""')
    assert all(row.allowed()[token] and row.consume(token, token == 0) for token in (3, 5, 4, 0))


def test_what_cannot_be_enforced_is_refused_before_sampling(model):
    Path("broken.json").write_text("{")
    for schema, message in [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced: Unsatisfiable"),
        ({"name": "pet", "schema": ANIMAL}, "Schema itself"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"const": "a" * 500_000}, "over the limit"),
        ("missing.json", "cannot read missing.json"),
        ("broken.json", "not valid JSON"),
        (int, "pydantic class"),
    ]:
        with pytest.raises(SettingsError, match=message):
            model.generate(["a"], schema=schema)
    with pytest.raises(DataError, match="start of a reply"):
        model.generate([[*tiny.chat("a"), templates.reply("{")]], schema=ANIMAL)


def test_a_long_chain_of_references_does_not_overflow_the_stack(model):
    chain = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(4000)} | {"a4000": ANIMAL}
    assert json.loads(model.generate(["a"], schema={"$ref": "#/$defs/a0", "$defs": chain})[0]) in ANIMAL["enum"]


def test_a_reference_to_a_url_or_a_file_is_not_followed(model):
    Path("animal.json").write_text(json.dumps(ANIMAL))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for reference in (
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.json",
            Path("animal.json").resolve().as_uri(),
        ):
            with pytest.raises(SettingsError, match="cannot be enforced"):
                model.generate(["a"], schema={"$ref": reference})
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.thorough
def test_grpo_learns_among_the_allowed_replies_and_resumes_only_with_the_same_schema(backbone):
    def is_owl(completions, **_):
        return [float(json.loads(text) == "owl") for text in completions]

    Path("animal.json").write_text(json.dumps(ANIMAL))
    recipe = {
        "task": "grpo",
        "model": backbone("llama", auto=AutoModelForCausalLM),
        "output": "run",
        "rewards": [is_owl],
    }
    recipe |= {"data": {"train": [{"prompt": a} for a in tiny.ANIMALS]}, "rollout": {"schema": "animal.json"}}
    trained = regraft.train(**recipe, train={"max_steps": 12, "batch_size": 2, "learning_rate": 3e-3})
    assert sum(is_owl(trained.generate(tiny.ANIMALS * 5, schema="animal.json", temperature=1, seed=0))) >= 36
    Path("animal.json").write_text(json.dumps({"enum": ["dog", "owl"]}))
    with pytest.raises(RunError, match=r"rollout\.schema was"):
        regraft.train(**recipe, train={"max_steps": 14, "batch_size": 2, "learning_rate": 3e-3})


def test_predict_and_eval_take_a_schemas_file_and_penalties(model, cli):
    Path("animal.json").write_text(json.dumps(ANIMAL))
    Path("reward.py").write_text("def owl(completions, **_):\n    return [float('owl' in c) for c in completions]\n")
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": animal} for animal in tiny.ANIMALS])
    bias = {token: -100 for text in ("c", "ca", "cat") for token in model.backbone.tokenizer.encode(text)[:1]}
    arguments = model.source.name, "rows.jsonl", "task=sft", "rollout.schema=animal.json", f"rollout.logit_bias={bias}"
    code, out, _ = cli("predict", *arguments, "rollout.presence_penalty=0.5")
    assert (code, {json.loads(json.loads(line)["completion"]) for line in out.splitlines()}) == (0, {"owl"})
    code, out, _ = cli("eval", *arguments, "rewards=[reward.py:owl]")
    assert (code, json.loads(out)["reward"]) == (0, 1)
