from pathlib import Path

import pytest
import torch
from seqeval.metrics import classification_report
from transformers import AutoModelForTokenClassification, AutoTokenizer, BertTokenizer, pipeline

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.engine.parallel.world import World

import tiny
from runs import first_update, train
from servers import call, serving

ROWS = tiny.entities(16)


@pytest.fixture(scope="module")
def run(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tag") / "run"
    held_out = [{"text": "the <b>cow</b> is in the barn", "spans": [[7, 10, "<i>"]]}]
    settings = {"train__max_steps": 40, "train__learning_rate": 1e-2, "train__keep": "last", "train__eval_every": 40}
    train(backbone("bert"), ROWS, str(folder), task="tag", data__eval=held_out, **settings)
    return folder


def test_the_loss_is_transformers_with_a_label_on_every_token(backbone):
    names = ["O", "B-x", "I-x"]
    folder = backbone("bert", auto=AutoModelForTokenClassification, id2label=dict(enumerate(names)))
    inputs = AutoTokenizer.from_pretrained(folder)("the qq is", return_tensors="pt")  # <s> the _ q q _is </s>
    expected = AutoModelForTokenClassification.from_pretrained(folder)(
        **inputs, labels=torch.tensor([[-100, 0, 0, 1, 2, 0, -100]])
    )
    loss, _ = first_update(task="tag", model=folder, data={"train": [{"text": "the qq is", "spans": [[4, 6, "x"]]}]})
    assert loss == pytest.approx(expected.loss.item(), abs=1e-5)


def test_the_metrics_are_seqevals(run):
    rows = [{"tokens": row["tokens"][i % 3 :] + ["in", "the"] * (i % 2)} for i, row in enumerate(ROWS)]
    rows = [
        row | {"ner_tags": (ROWS[i]["ner_tags"][i % 4 :] + ["O"] * 5)[: len(row["tokens"])]}
        for i, row in enumerate(rows)
    ]
    predicted, metrics = regraft.predict(run, rows), regraft.evaluate(run, rows)
    report = classification_report(*([row[key] for row in predicted] for key in ("ner_tags", "tags")), output_dict=True)
    expected = {name.removesuffix("-score"): report["micro avg"][name] for name in ("f1-score", "precision", "recall")}
    expected |= {f"f1/{label}": report[label]["f1-score"] for label in ("animal", "place")}
    assert 0 < metrics["f1"] < 1 and {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_predict_the_server_and_the_pipeline_give_the_same_entities(run):
    text, words = "the cow is in the barn", ROWS[1]["tokens"]
    [row], [of_words] = regraft.predict(run, [{"text": text, "spans": []}]), regraft.predict(run, [{"tokens": words}])
    assert [(span["text"], span["label"]) for span in row["spans"]] == [("cow", "animal"), ("the barn", "place")]
    assert (list(row), of_words["tags"]) == (["text", "given_spans", "spans"], ROWS[1]["ner_tags"])
    with serving(str(run)) as (port, _, _):
        first, second, empty = call(port, "/tag", {"input": [text, words, ""]})[1]["results"]
        assert call(port, "/tag", {"input": [[1]]})[0] == 400
    assert first["spans"] == [pytest.approx(span) for span in row["spans"]]
    assert (second["tags"], empty) == (of_words["tags"], {"spans": []})
    regraft.export(run, "out")
    plain = pipeline("token-classification", "out", aggregation_strategy="simple")(text)
    assert [(e["word"].strip(), e["end"], e["entity_group"]) for e in plain] == [
        (span["text"], span["end"], span["label"]) for span in row["spans"]
    ]


def test_offsets_are_into_the_text_that_predict_writes(run):
    words = ["the", "cow", "is", "in", "the", "barn", "."]
    rows = [{"tokens": words, "text": text} for text in (" the  cow is in the barn.", "The cow's in the barn.")]
    fitting, other = predicted = regraft.predict(run, rows)
    assert (fitting["text"], other["given_text"]) == (rows[0]["text"], rows[1]["text"])
    assert all(row["spans"] for row in predicted)
    assert all(row["text"][s["start"] : s["end"]] == s["text"] for row in predicted for s in row["spans"])


@pytest.mark.thorough
def test_tune_ranks_trials_by_f1(backbone):
    space, data = {"train.learning_rate": [0, 1e-2]}, {"train": ROWS, "eval": ROWS}
    best = regraft.tune(task="tag", model=backbone("bert"), data=data, train={"epochs": 5}, space=space, trials=2)
    assert (best["metric"], best["settings"]) == ("f1", {"train.learning_rate": 1e-2})


def test_the_report_marks_entities_and_escapes_them_and_doctor_is_content(run, cli):
    page = (run / "report.html").read_text()
    assert '&lt;b&gt;<mark class="wrong">cow <small>&lt;i&gt;</small></mark>&lt;/b&gt;' in page and "<i>" not in page
    code, out, _ = cli("doctor", run)
    assert code == 0 and "B-animal" in out


def test_a_long_text_is_trained_on_and_tagged_in_windows_with_parts_of_words(backbone):
    text, spans = "", []
    for animal, place in zip(tiny.ANIMALS * 6, tiny.PLACES * 6, strict=True):
        spans.append((len(text) + 4, len(text) + 7, "animal"))
        text += f"the {animal}q is in the {place} .\n"
    rows = [{"text": text, "spans": spans}]
    model, _ = train(
        backbone("bert"), rows, task="tag", model__max_length=32, train__max_steps=40, train__learning_rate=1e-2
    )
    assert [(entity["start"], entity["end"], entity["label"]) for entity in model.tag([text])[0]] == spans


@pytest.mark.parametrize(("words", "window"), [(3, 128), (140, 142), (200, tiny.POSITIONS)])
def test_a_window_is_as_long_as_the_longest_training_text(backbone, words, window):
    rows = [{"tokens": ["the"] * words, "tags": ["B-x"] * words}]
    assert train(backbone("bert"), rows, task="tag", train__max_steps=1)[0].max_length == window


def test_a_rare_span_that_cuts_a_word_is_counted(backbone, caplog):
    rows = [{"text": "the cow", "spans": [[4, 7, "x"]]}] * 60 + [{"text": "the cow", "spans": [[4, 6, "x"]]}]
    model, _ = train(backbone("bert"), rows, task="tag", train__max_steps=1)
    assert not model.subwords and "1 spans do not begin and end with a word, such as 'co'" in caplog.text


def test_of_overlapping_spans_the_longest_is_trained_on_and_all_are_evaluated(backbone, caplog):
    rows = [{"text": "in the barn", "spans": [[3, 6, "x"], [3, 11, "y"], [7, 11, "y"]]}]
    model, _ = train(backbone("bert"), rows, task="tag", train__max_steps=20, train__learning_rate=1e-2)
    metrics = regraft.evaluate(model, rows)
    assert (metrics["precision"], metrics["recall"], metrics["f1/y"]) == pytest.approx((1, 1 / 3, 2 / 3))
    assert "2 spans overlap another, such as 'the' as x" in caplog.text


@pytest.mark.parametrize(("rows", "given", "steps"), [(100, {}, 325), (2000, {}, 375), (100, {"epochs": 1}, 13)])
def test_few_rows_get_more_epochs(backbone, rows, given, steps):
    plan = regraft.train(
        task="tag", model=backbone("bert"), data={"train": tiny.entities(rows)}, train=given, dry_run=True
    )
    assert f"{rows:,} examples, {steps} steps" in plan


def test_with_wordpiece_only_a_words_first_token_has_a_loss():
    folder = tiny.save(Path("model"), "bert", AutoModelForTokenClassification, id2label={0: "O", 1: "B-x", 2: "I-x"})
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "cow", "##s", "-"]
    tokenizer = BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    tokenizer.save_pretrained(folder)
    labels = torch.tensor([[-100, 0, -100, 1, -100, -100, -100, -100]])  # [CLS] the ##s cow ##s - cow [SEP]
    plain = AutoModelForTokenClassification.from_pretrained(folder)
    expected = plain(**tokenizer("thes cows-cow", return_tensors="pt"), labels=labels).loss.item()
    loss, _ = first_update(
        task="tag", model=folder, data={"train": [{"tokens": ["thes", "cows-cow"], "tags": ["O", "B-x"]}]}
    )
    assert loss == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("rows", "epochs", "rate"), [(100, 25, 2e-4), (2000, 3, 1e-4)])
def test_many_rows_take_fewer_epochs_at_a_lower_rate(backbone, rows, epochs, rate):
    recipe = make_recipe(None, {"task": "tag", "model": backbone("bert"), "data": {"train": tiny.entities(rows)}})
    settings = prepare(recipe, World(torch.device("cpu"))).settings
    assert (settings.epochs, settings.learning_rate) == (epochs, rate)
