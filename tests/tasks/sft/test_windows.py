"""Nothing that fits is cut in training or scoring. What cannot fit is trained in windows, or refused."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.core.errors import DataError
from regraft.data.chats import read_chat
from regraft.engine.parallel.world import World
from regraft.inputs import turn_tokens
from regraft.inputs.chat_template import ChatTemplate, plain_template
from regraft.inputs.completions import PolicyEncoder
from regraft.inputs.text import TextEncoder

import templates
import tiny
from runs import assert_same_weights, close, train
from servers import call as post
from servers import serving
from templates import WEATHER, call, reply, result, user

LM = {"auto": AutoModelForCausalLM}
SCORER = {"auto": AutoModelForSequenceClassification, "num_labels": 1}
BOOK = " ".join(f"the {a} is in the {p} {n} ." for n in range(2) for a in tiny.ANIMALS for p in tiny.PLACES)
EOS, BOS = 0, 2


@cache
def encoder(limit, style="bos", truncates=False):
    tokenizer = tiny.tokenizer(style, chat_template=tiny.CHAT_TEMPLATE)
    return PolicyEncoder(TextEncoder(tokenizer, limit, False), {}, {EOS}, truncates)


def labels_of(sequences, limit):
    for sequence in sequences:
        whole = (*sequence.ids, sequence.labels[-1])
        assert len(whole) <= limit and sequence.labels == tuple(whole[place + 1] for place in sequence.reads)
    return [label for sequence in sequences for label in sequence.labels]


def examples_of(model, rows, task="sft", **settings):
    recipe = make_recipe(None, {"task": task, "model": model, "data.train": rows, "output": "run"} | settings)
    [stream] = prepare(recipe, World(torch.device("cpu"))).stepper.streams.values()
    return [stream.data[number] for number in range(len(stream.data))]


@given(st.sampled_from([8, 9, 33]), st.sampled_from(["bos", "bare"]), st.integers(1, 300), st.sampled_from(["", "owl"]))
def test_every_token_of_a_text_is_trained_once_and_the_end_token_only_at_its_end(limit, style, size, prompt):
    dialogues, text = encoder(limit, style), " " + BOOK[:size]
    windows = dialogues.answer(prompt, text)
    expected = [*dialogues.tokenizer(text, add_special_tokens=False).input_ids, EOS]
    assert labels_of(windows, limit) == expected[style == "bare" and not prompt :]
    assert style == "bare" or all(window.ids[0] == BOS for window in windows)
    assert not any(window.truncated for window in windows)


@pytest.mark.parametrize("task", ["sft", "distill"])
@pytest.mark.parametrize("limit", [None, 64])
def test_each_window_of_a_long_text_is_an_example(backbone, task, limit):
    folder = backbone("llama", **LM, style="bos")
    settings = {"loss.teacher": folder, "loss.on_policy": 0} if task == "distill" else {}
    examples = examples_of(folder, [{"text": BOOK}, {"text": "owl"}], task, **settings, **{"model.max_length": limit})
    expected = [token for text in (BOOK, "owl") for token in (*tiny.tokenizer()(text).input_ids, EOS)]
    assert labels_of([window for [window] in examples], limit or tiny.POSITIONS) == expected
    assert len(examples) <= len(expected) / ((limit or tiny.POSITIONS) - 2) + 2


def test_the_held_out_loss_is_over_every_token(backbone):
    folder = backbone("llama", **LM, style="bos")
    plain, windows = AutoModelForCausalLM.from_pretrained(folder), encoder(tiny.POSITIONS).answer("", BOOK)
    with torch.no_grad():
        each = [plain(torch.tensor([w.ids])).logits[0].log_softmax(-1)[w.reads, w.labels] for w in windows]
    assert len(windows) > 3
    close(regraft.evaluate(folder, [{"text": BOOK}])["loss"], -torch.cat(each).mean())


def test_a_folder_of_documents_is_trained_whole_and_resumes_exactly(backbone):
    folder = backbone("llama", **LM, style="bos")
    texts = {"a.txt": f"One.\n\n{BOOK}\n\nTwo.\n", "notes/b.md": "# Owls\n\nThey hunt.", "notes/empty.txt": " "}
    for name, text in texts.items():
        Path("books", name).parent.mkdir(parents=True, exist_ok=True)
        Path("books", name).write_text(text)
    trained = labels_of([window for [window] in examples_of(folder, "books")], tiny.POSITIONS)
    assert tiny.tokenizer().decode(trained) == f"{texts['a.txt']}</s>{texts['notes/b.md']}</s>"
    settings = {"task": "sft", "train__batch_size": 2, "train__schedule": "constant", "train__warmup": 0}
    whole, _ = train(folder, "books", "whole", train__max_steps=3, **settings)
    train(folder, "books", train__max_steps=1, **settings)
    assert_same_weights(train(folder, "books", train__max_steps=3, **settings)[0], whole)
    for split in ("train", "test"):
        Path("books", f"{split}.txt").write_text(split)
    with pytest.raises(DataError, match="several splits"):
        examples_of(folder, "books", output="other")


@pytest.mark.parametrize(
    "row", [{"text": "owl"}, {"prompt": "owl", "completion": BOOK}, {"messages": tiny.chat("owl", BOOK)}]
)
def test_rows_that_surely_fit_are_not_tokenized_before_their_step(backbone, monkeypatch, row):
    folder, encoded, answer = backbone("llama", **LM), [], PolicyEncoder.answer
    monkeypatch.setattr(PolicyEncoder, "answer", lambda *given: encoded.append(given) or answer(*given))
    recipe = make_recipe(None, {"task": "sft", "model": folder, "data.train": [row] * 200, "output": "run"})
    prepare(recipe, World(torch.device("cpu")))
    assert len(encoded) <= 1


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("long", [None, 1, 21])
def test_every_reply_of_a_long_chat_is_trained_once_with_its_question_and_the_system_prompt(truncates, long):
    said = [BOOK if number == long else f"{tiny.ANIMALS[number % 8]} {number}" for number in range(60)]
    chat, dialogues = [{"role": "system", "content": "good"}, *tiny.chat(*said)], encoder(128, truncates=truncates)
    windows, decode = dialogues.answer(chat[:2], chat[2:]), dialogues.tokenizer.decode
    assert decode(labels_of(windows, 128)) == "".join(f"{text}</s>" for text in said[1::2])
    if long is None:
        assert all(decode(window.ids).startswith("<turn>system\ngood</s>\n<turn>user\n") for window in windows)
        [whole] = encoder(10_000).answer(chat[:2], chat[2:])
        assert sum(map(len, windows)) < 3 * len(whole)


LONG_ROWS = {
    "sft": {"prompt": BOOK, "completion": " good"},
    "sft on a chat": {"messages": tiny.chat("owl", "good", BOOK, "good")},
    "dpo": {"prompt": "owl", "chosen": " good", "rejected": BOOK},
    "dpo on a chat": {"prompt": tiny.chat(BOOK), "chosen": "good", "rejected": "bad"},
    "reward": {"prompt": BOOK, "chosen": " good", "rejected": " bad"},
    "kto": {"prompt": "owl", "completion": BOOK, "label": False},
}


@pytest.mark.parametrize("case", LONG_ROWS)
def test_a_row_that_cannot_fit_is_refused_before_step_1_or_skipped_and_is_cut_only_under_a_given_limit(backbone, case):
    task, folder = case.split()[0], backbone("llama", **LM)
    short = json.loads(json.dumps(LONG_ROWS[case]).replace(BOOK, " cat"))
    rows = [short, short, LONG_ROWS[case]]
    with pytest.raises(DataError, match=r"Row 3: .*does not fit.*model\.max_length=160.*data\.bad_rows=skip"):
        examples_of(folder, rows, task)
    _, [step] = train(folder, rows, task=task, data__bad_rows="skip", data__eval=rows)
    assert json.loads(Path("run/run.json").read_text())["rows"].items() >= {"read": 3, "dropped": 1}.items()
    assert not step.get("texts_cut")
    assert train(folder, rows, "cut", task, model__max_length=160)[1][0]["texts_cut"]


def test_a_reward_model_reads_what_fits_its_context_whatever_it_was_trained_with(backbone):
    folder, text = backbone("llama", **SCORER), BOOK[:300]
    train(folder, tiny.preferences(8), task="reward", model__max_length=16)
    [tokens] = regraft.load("run").tokenize([text])
    assert list(tokens.ids) == tiny.tokenizer()(text).input_ids
    assert len(regraft.load("run").tokenize([BOOK])[0]) == tiny.POSITIONS, "it was trained on cut texts"
    with pytest.raises(DataError, match="does not fit"):
        regraft.load(folder).score([BOOK])
    with serving(folder) as (port, _, _):
        assert [post(port, "/score", {"input": [given]})[0] for given in (text, BOOK)] == [200, 400]


def test_a_classifier_with_a_short_context_scores_all_of_a_long_sample(backbone):
    model = regraft.load(backbone("bert", **SCORER))
    windows = model.dialogues.windows(BOOK)
    assert [token for window in windows for token in window.ids[1:-1]] == tiny.tokenizer()(BOOK).input_ids
    assert all((window.ids[0], window.ids[-1]) == (BOS, EOS) and len(window) <= tiny.POSITIONS for window in windows)
    close(model.score_in_windows(["owl", BOOK]), [*model.score(["owl"]), np.mean(model.score_tokens(windows))])


def test_a_reward_model_scores_a_sample_that_is_longer_than_its_context(backbone):
    policy, judge = backbone("llama", **LM, max_position_embeddings=4096), backbone("bert", **SCORER)
    found = regraft.evaluate(policy, [{"prompt": BOOK}], rewards=[judge], rollout={"max_new_tokens": 2})
    [reply] = regraft.load(policy).generate([BOOK], max_new_tokens=2)
    close(found["reward"], regraft.load(judge).score_in_windows([BOOK + reply])[0])


def test_a_teacher_with_a_shorter_context_sets_the_size_of_the_windows(backbone):
    settings = {"loss.teacher": backbone("llama", **LM, max_position_embeddings=80), "loss.on_policy": 0}
    assert labels_of([w for [w] in examples_of(backbone("llama", **LM), [{"text": BOOK}], "distill", **settings)], 80)


def long_chat(exchanges, calls=0):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(exchanges):
        messages.append(user(f"Question {number}?"))
        for step in range(calls if number % 3 == 0 else 0):
            messages += [reply(tool_calls=[call(f"City {step}")]), result(f"{step} mm")]
        messages.append(reply(f"Answer {number}."))
    return read_chat(messages, [WEATHER] if calls else None)


def bundled_encoder(name):
    tokenizer = templates.tokenizer("") if name == "plain" else templates.bundled(name)
    tokenizer.chat_template = tokenizer.chat_template or plain_template(tokenizer)
    return PolicyEncoder(TextEncoder(tokenizer, 1 << 20, False), {}, {tokenizer.eos_token_id})


@pytest.mark.parametrize(("name", "calls"), [("plain", 0), ("qwen3", 0), ("qwen2_5", 1)])
def test_the_work_for_a_chat_is_in_proportion_to_its_length(monkeypatch, name, calls):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given, **more: count(given[1]) or render(*given, **more))

    def count(chat):
        rendered[-1] += len(chat)

    for messages in (40, 400):
        chat = long_chat(1, messages // 2) if calls else long_chat(messages // 2)
        rendered.append(0)
        bundled_encoder(name).answer(chat[:2], chat[2:])
    assert rendered[1] < 12 * rendered[0]


NUMBERED = tiny.CHAT_TEMPLATE.replace("<turn>{{ m.role }}", "<turn>{{ loop.index }}{{ m.role }}").replace(
    "<turn>assistant", "<turn>{{ messages | length + 1 }}assistant"
)


@pytest.mark.parametrize("name", ["numbered", "plain", *templates.NAMES])
@pytest.mark.thinned(25)
def test_a_long_chat_has_the_tokens_that_rendering_each_turn_anew_gives(monkeypatch, name):
    dialogues = bundled_encoder("plain" if name == "numbered" else name)
    if name == "numbered":
        dialogues.tokenizer.chat_template = NUMBERED

    def encoded(chat):
        try:
            return dialogues.answer(chat[:1], chat[1:])
        except DataError as error:
            return str(error)

    chats = [long_chat(20)[1:], long_chat(10, calls=3)[1:]]
    found = list(map(encoded, chats))
    monkeypatch.setattr(turn_tokens, "SHORT_CHAT", 1000)
    assert found == list(map(encoded, chats)) and not isinstance(found[0], str)
