"""Encoder-decoders that hear or see, against transformers."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import regraft
from regraft.core.errors import ModelError
from regraft.engine.media import feature_cache
from regraft.engine.media.encoders import EncoderTower

import tiny
import tiny_speech
from gradients import assert_same_gradients, gradients_of
from runs import assert_same_curve, first_update, train
from tiny_speech import IDS, MODELS, auto_class, plain_inputs, plain_texts, rows


def encoded_clips(monkeypatch):
    """A list that gets the size of each batch that an encoder runs on."""
    sizes, encode = [], EncoderTower._encode

    def counted(tower, inputs):
        sizes.append(len(states := encode(tower, inputs)))
        return states

    monkeypatch.setattr(EncoderTower, "_encode", counted)
    return sizes


def plain_loss(network, folder, examples):
    """Whisper's labels are those of transformers' own recipe: the tokenizer's, without the start token."""
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    is_whisper, start = network.config.model_type == "whisper", network.generation_config.decoder_start_token_id
    if getattr(network.generation_config, "is_multilingual", False):
        tokenizer.set_prefix_tokens("german", "transcribe")
    for row in examples:
        if is_whisper:
            ids = tokenizer(f" {row['text']}").input_ids
        else:
            ids = [start, *tokenizer.encode(row["text"], add_special_tokens=False), tokenizer.eos_token_id]
        logits = network(**plain_inputs(folder, row), decoder_input_ids=torch.tensor([ids[:-1]])).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none"))
    return torch.cat(losses).mean()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.thinned(4)
def test_the_loss_and_the_gradients_are_those_of_transformers(transcriber, kind):
    quiet = {"encoder": tiny_speech.WAV2VEC | {"apply_spec_augment": False}} if kind == "wav2vec2_bert" else {}
    folder = tiny_speech.save("quiet", kind, **quiet) if quiet else transcriber(kind)
    examples = [*rows(kind, 5), rows(kind)[0] | {"text": "bad"}]  # The last shares a source, the fifth only a size.
    model = {"name": folder, "dropout": 0.0, "processor": {"language": "de"} if kind == "whisper" else {}}
    loss, gradients = first_update(task="sft", model=model, data={"train": examples})
    network = auto_class(kind).from_pretrained(folder)
    (expected := plain_loss(network, folder, examples)).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    gradients = {name.removeprefix("backbone.network."): gradient for name, gradient in gradients.items()}
    assert any(gradient.any() for name, gradient in gradients.items() if "encoder." in name)
    assert_same_gradients(gradients, gradients_of(network), 1e-3)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.thinned(4)
def test_greedy_texts_are_those_of_transformers_and_follow_the_source(transcriber, kind):
    folder, examples = transcriber(kind), rows(kind, 5)
    model = regraft.load(folder)
    assert model.engine.verdict.path == "unpadded"
    texts = model.generate(examples, max_new_tokens=8)
    assert texts == plain_texts(folder, kind, examples, max_new_tokens=8)
    logprobs = [completion.sample.logprobs for _, completion in model.completions(examples, max_new_tokens=2)]
    assert logprobs[0] != pytest.approx(logprobs[4], abs=1e-4)  # Their sources have one size.


@torch.no_grad()
def undecided(folder, examples):
    """A copy in which the first clip is German and some other is not. A random model would hear one language in all."""
    network, start = auto_class("whisper").from_pretrained(folder), torch.tensor([[IDS["startoftranscript"]]])
    outputs = (network.model(**plain_inputs(folder, row), decoder_input_ids=start) for row in examples)
    states = torch.stack([output.last_hidden_state[0, 0] for output in outputs])
    mean, table = states.mean(0), network.get_input_embeddings().weight
    direction = states[0] - mean * (states[0] @ mean) / (mean @ mean)
    table[IDS["zh"]], table[IDS["de"]] = table[IDS["en"]] - direction, table[IDS["en"]] + direction
    shutil.copytree(folder, "undecided")
    network.save_pretrained("undecided")
    return "undecided"


def test_with_no_language_each_clip_is_trained_under_the_one_that_transformers_detects(transcriber, monkeypatch):
    examples = rows(count=6)
    folder = undecided(transcriber(), examples)
    network = auto_class("whisper").from_pretrained(folder)
    tokenizer, losses, languages = transformers.AutoTokenizer.from_pretrained(folder), [], set()
    for row in examples:
        inputs = plain_inputs(folder, row)
        languages.add(language := int(network.detect_language(inputs["input_features"])))
        text = tokenizer.encode(f" {row['text']}", add_special_tokens=False)
        ids = torch.tensor(
            [IDS["startoftranscript"], language, IDS["transcribe"], IDS["notimestamps"], *text, IDS["endoftext"]]
        )
        logits = network(**inputs, decoder_input_ids=ids[None, :-1]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[1:], ids[2:], reduction="none"))
    (expected := torch.cat(losses).mean()).backward()
    sizes = encoded_clips(monkeypatch)
    loss, gradients = first_update(task="sft", model=folder, data={"train": examples})
    assert len(languages) > 1 and sum(sizes) == len(examples)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(
        {n.removeprefix("backbone.network."): g for n, g in gradients.items()}, gradients_of(network), 1e-3
    )
    texts = regraft.load(folder).generate(examples, max_new_tokens=6)
    assert texts == plain_texts(folder, "whisper", examples, max_new_tokens=6)


def test_a_bos_is_trained_only_in_a_model_that_writes_one(transcriber):
    shutil.copytree(transcriber("wav2vec2_bert"), "with_bos")
    network = auto_class("wav2vec2_bert").from_pretrained("with_bos")
    network.get_output_embeddings().bias.data[2] = 30
    network.save_pretrained("with_bos")
    models = map(regraft.load, (transcriber("wav2vec2_bert"), "with_bos"))
    plain, with_bos = (model.check_sequences([["", "good"]])[0].labels for model in models)
    assert with_bos == (2, *plain)


def test_detection_under_autocast_costs_the_decoder_no_gradient(transcriber):
    _, gradients = first_update(task="sft", model=transcriber(), data={"train": rows()}, train={"precision": "bf16"})
    assert gradients["backbone.network.model.decoder.layers.0.fc1.weight"].any()


def test_loading_runs_no_encoder_and_samples_share_their_source(transcriber, monkeypatch):
    sizes = encoded_clips(monkeypatch)
    model = regraft.load(transcriber())
    assert not sizes
    assert len(set(model.generate(rows(count=1) * 4, temperature=1.0, seed=0, max_new_tokens=4))) > 1
    assert sizes == [1]


@pytest.mark.parametrize("rank", [2, None])
@pytest.mark.thinned(2)
def test_a_frozen_encoder_stays_as_it_is_and_runs_once_for_each_clip(transcriber, monkeypatch, rank):
    settings = {"model.train_towers": False, "adapter.rank": rank, "train.epochs": 3}
    sizes = encoded_clips(monkeypatch)
    steps = []

    def forget(record, model):
        steps.append(sum(sizes))
        feature_cache.IN_MEMORY.clear()

    model, _ = train(transcriber(), rows(), task="sft", callbacks=[forget], **settings)
    assert steps[0] == steps[2] >= 4
    start = regraft.load(transcriber()).backbone.network.model.encoder
    torch.testing.assert_close(model.backbone.network.model.encoder.state_dict(), start.state_dict(), atol=0, rtol=0)
    assert any(weight.requires_grad for weight in model.backbone.network.model.decoder.parameters())


def test_a_replay_draws_the_masks_of_spec_augment_again(transcriber):
    folder = transcriber(apply_spec_augment=True, mask_time_prob=0.5)
    model = regraft.load(folder)
    model.prepare_for_training()
    model.train()
    [sequence] = model.check_sequences(model.check_inputs[:1])
    outputs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outputs.append(model([sequence]).sum().item())
    assert outputs[0] == outputs[1] != outputs[2]


def test_a_small_budget_changes_nothing(transcriber):
    settings = {"task": "sft", "model": transcriber(), "data.train": rows(count=6), "adapter.rank": 2}
    (loss, gradients), (split_loss, split) = (first_update(**settings, **{"train.max_tokens": n}) for n in (4096, 64))
    assert split_loss == pytest.approx(loss, rel=1e-5)
    assert any(gradient.any() for name, gradient in gradients.items() if ".encoder." in name)
    assert_same_gradients(split, gradients, 1e-3)


@pytest.mark.thorough
def test_two_processes_follow_the_curve_of_one(transcriber):
    for output, workers in (("alone", 1), ("two", 2)):
        settings = {"parallel.workers": workers, "data.eval": rows(count=3), "train.batch_size": 4}
        train(transcriber(), rows(count=9), output, "sft", **settings)  # The last step has one row for two processes.
    (steps, evaluations), (expected, expected_evaluations) = (
        tiny.read_metrics(Path(name)) for name in ("two", "alone")
    )
    assert_same_curve(steps, expected)
    assert evaluations[0]["eval"] == pytest.approx(expected_evaluations[0]["eval"], rel=1e-4)


def test_another_kind_of_speech_model_is_refused_by_name():
    transformers.SpeechT5Config().save_pretrained("other")
    Path("other/model.safetensors").touch()
    with pytest.raises(ModelError, match=r"\(speecht5\) is not.*whisper, moonshine"):
        regraft.load("other", task="sft")
