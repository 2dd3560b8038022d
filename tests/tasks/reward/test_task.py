import json
from math import exp, log
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import regraft
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.preferences import preference_shape
from regraft.data.shapes.reader import read_examples
from regraft.tasks.reward.task import bradley_terry

import tiny
from runs import assert_same_curve, close, train

ROWS = tiny.preferences(16)
CHATTY = {"tokenizer_options": {"chat_template": tiny.CHAT_TEMPLATE, "pad_token": "</s>"}}


def test_bradley_terry_by_hand():
    found = bradley_terry(torch.tensor([2.0, 0.0]), torch.tensor([1.0, 0.0]), torch.tensor([0.5, 0.0]), 0.1)
    assert found.sum() == pytest.approx(log(1 + exp(-0.5)) + 0.1 * 9 + log(2))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {}),
        ("gpt2", {"adapter__rank": 4}),
        ("qwen3", {"adapter__rank": 4, "model__quantize": "nf4"}),
        ("mamba", {}),
        ("llama", {"data__chat": True}),
    ],
)
def test_a_reward_model_learns(backbone, kind, settings):
    rows = tiny.preferences(32)
    held_out = {"data__eval": rows[24:], "train__eval_every": 99}
    train(backbone(kind), rows[:24], task="reward", train__epochs=6, train__learning_rate=5e-3, **held_out, **settings)
    before, after = (line["eval"] for line in tiny.read_metrics(Path("run"))[1])
    assert after["accuracy"] == 1
    assert after["margin"] > before["margin"] + 0.5


def test_the_first_step_equals_plain_transformers_and_computes_each_prompt_once(backbone):
    folder = backbone("llama", auto=AutoModelForSequenceClassification, num_labels=1, dropout=0.2)
    rows = [row | {"prompt": f"{i} {row['prompt']}", "margin": i / 4} for i, row in enumerate(ROWS[:8])]
    _, steps = train(folder, rows, task="reward", loss__center=0.1)
    plain, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), tiny.tokenizer()
    ids = [[tokenizer(row["prompt"] + row[side]).input_ids for side in ("chosen", "rejected")] for row in rows]
    chosen, rejected = torch.stack([torch.cat([plain(torch.tensor([s])).logits[0] for s in pair]) for pair in ids]).T
    loss = (0.1 * (chosen + rejected) ** 2 - torch.sigmoid(chosen - rejected - torch.arange(8) / 4).log()).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
    assert_same_curve(steps, [{"loss": loss.item(), "grad_norm": norm.item()}])
    assert steps[0]["tokens"] == len({tuple(s[: end + 1]) for pair in ids for s in pair for end in range(len(s))})


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_budget_and_path_do_not_change_the_curve(backbone, kind):
    _, expected = train(backbone(kind), ROWS, task="reward")
    for number, change in enumerate([{"train__max_tokens": 8}, {"train__max_tokens": 40}, {"engine": "padded"}]):
        assert_same_curve(train(backbone(kind), ROWS, f"run{number}", "reward", **change)[1], expected)


@pytest.mark.parametrize(
    ("row", "chat", "expected"),
    [
        ({"prompt": "q ", "chosen": "a", "rejected": "b"}, False, ("q a", "q b")),
        ({"chosen": "q a", "rejected": "q b"}, False, ("q a", "q b")),
        ({"question": "q ", "response_j": "a", "response_k": "b"}, False, ("q a", "q b")),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, True, None),
        ({"prompt": tiny.chat("q"), "chosen": "a", "rejected": "b"}, False, None),
        (
            {"prompt": tiny.chat("q"), "chosen": tiny.chat("q", "a")[1:], "rejected": tiny.chat("q", "b")[1:]},
            False,
            None,
        ),
        ({"prompt": "q", "chosen": tiny.chat("q", "a"), "rejected": tiny.chat("q", "b")}, False, None),
        ({"chosen": tiny.chat("q", "a"), "rejected": tiny.chat("q", "b")}, False, None),
    ],
)
def test_every_preference_shape(row, chat, expected):
    [found] = read_examples([row], [preference_shape(chat)], ReadingSettings(), "train").rows
    assert found.sides == (expected or (tiny.chat("q", "a"), tiny.chat("q", "b")))


def test_chats_are_pooled_on_their_real_end_where_pad_is_eos(backbone):
    model, _ = train(backbone("llama", **CHATTY), ROWS, task="reward", data__chat=True)
    chats = [tiny.chat("cat", "dog", "owl", answer) for answer in ("good", "bad")]
    scores = model.score(chats)
    assert abs(scores[0] - scores[1]) > 1e-4
    assert regraft.evaluate("run", ROWS) == regraft.evaluate(model, ROWS, data={"chat": True})
    regraft.export("run", "exported")
    exported = regraft.load("exported").backbone.tokenizer
    inputs = exported.apply_chat_template([*chats, tiny.chat("a", "b")], padding=True, return_tensors="pt")
    close(AutoModelForSequenceClassification.from_pretrained("exported")(**inputs).logits[:2, 0].detach(), scores)


def test_eval_gives_the_length_baseline_and_drops_equal_pairs(backbone):
    model, _ = train(backbone("llama"), ROWS, task="reward")
    rows = [
        {"chosen": a, "rejected": b}
        for a, b in [("long cat", "dog"), ("cat", "long dog"), ("long owl", "o"), ("a", "a")]
    ]
    margins = -np.diff(model.score([text for row in rows[:3] for text in row.values()]))[::2]
    expected = {
        "accuracy": np.mean(margins > 0),
        "margin": margins.mean(),
        "longer_wins": 2 / 3,
        "count": 3,
        "dropped": 1,
    }
    assert regraft.evaluate(model, rows) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(regraft.DataError, match="no pair is left"):
        train(backbone("llama"), rows[3:], "none", "reward")
    assert not Path("none").exists()


def test_predict_reads_texts_answered_prompts_and_chats(cli, backbone):
    model, _ = train(backbone("llama", **CHATTY), ROWS, task="reward")
    forms = [
        ({"text": "cat dog"}, "cat dog"),
        ({"prompt": "cat", "completion": " dog", "text": "other"}, "cat dog"),
        ({"messages": tiny.chat("cat", "dog")}, tiny.chat("cat", "dog")),
    ]
    for row, item in forms:
        _, out, _ = cli("predict", "run", tiny.write_jsonl(Path("rows.jsonl"), [row]))
        close(json.loads(out)["score"], model.score([item])[0])
    assert json.loads(cli("doctor", "run", "--json")[1])["saved_error"] < 1e-5
