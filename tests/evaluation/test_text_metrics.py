import re
import string

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from regraft.evaluation.result import is_lower_better
from regraft.evaluation.text_metrics import TEXT_METRICS, score_text

ENGLISH = [
    (["The cat sat on the mat.", "A cat was sitting on a mat"], "the cat is on a mat, isn't it?"),
    (["It cost $3.50 (in 1914\u20131918)", "3.50"], "It\u2019s 3.50 in 1914\u20131918 \u2014 roughly\u2026"),
    (["snake_case and CamelCase\nin two lines", "none"], "snake case,  camelcase"),
    (["an answer", "another"], ""),
    (["no", "No."], "No."),
]


def squad_f1(*texts):
    """By the definition in SQuAD's evaluation script."""
    bare = (text.lower().translate(str.maketrans("", "", string.punctuation)) for text in texts)
    gold, written = (re.sub(r"\b(a|an|the)\b", " ", text).split() for text in bare)
    same = sum(min(gold.count(word), written.count(word)) for word in set(gold))
    return same and 2 / (len(gold) / same + len(written) / same)


def corpus_score(metric, rows, counts=None):
    statistics = np.array([score_text(metric, references, text) for references, text in rows], float)
    return TEXT_METRICS[metric].from_sums(np.array([counts or [1] * len(rows)], float) @ statistics)[0]


@pytest.mark.parametrize("count", [1, 2])
def test_on_english_each_is_its_librarys_figure_for_the_corpus_and_for_a_resample(count):
    rows = [(references[:count], text) for references, text in ENGLISH]
    for counts in ([1, 1, 1, 1, 1], [3, 0, 1, 0, 1]):
        drawn = [row for row, times in zip(rows, counts, strict=True) for _ in range(times)]
        references, texts = zip(*drawn, strict=True)
        expected = {
            "chrf": sacrebleu.corpus_chrf(texts, list(zip(*references, strict=True))).score,
            "f1": np.mean([max(squad_f1(one, text) for one in several) for several, text in drawn]),
        }
        for name, variant in {"rouge": "rougeL", "rouge1": "rouge1", "rouge2": "rouge2"}.items():
            expected[name] = np.mean([RougeScorer([variant]).score_multi(*row)[variant].fmeasure for row in drawn])
        assert {name: corpus_score(name, rows, counts) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reference", "near", "expected"),
    [
        ("\u043a\u043e\u0442 \u0441\u043f\u0438\u0442", "\u00ab\u041a\u043e\u0442\u00bb \u0435\u0441\u0442", 1 / 2),
        ("\u732b\u5728\u7761\u89c9\u3002", "\u732b\u5728\u5403\u996d", 1 / 2),  # Chinese, by its characters.
        ("\u0915\u093f\u0924\u093e\u092c \u0939\u0948\u0964", "\u0915\u0924\u092c \u0939\u0948", 1 / 2),  # Vowel signs.
        ("caf\u00e9 th\u00e9", "cafe\u0301 th\u00e8", 1 / 2),
    ],
)
def test_every_script_counts(reference, near, expected):
    for name in ("f1", "rouge", "rouge1"):
        assert [corpus_score(name, [([reference], text)]) for text in (reference, near, "")] == [1, expected, 0]
    assert corpus_score("chrf", [([reference], reference)]) == 100


def test_a_reference_that_is_only_an_article_or_a_sign_is_not_matched_by_nothing():
    pairs = [("A", "a."), ("A", ""), ("A", "the"), ("", ""), ("", "a"), ("+", "-"), ("+", "+")]
    assert [score_text("f1", [reference], text)[0] for reference, text in pairs] == [1, 0, 0, 1, 0, 0, 1]


def test_error_rates_and_exact_match_take_the_nearest_reference():
    assert score_text("wer", ["a b c", "x y"], "x z") == (1, 2)
    assert score_text("exact_match", ["a", "b"], " b\n") == (1, 1)


@pytest.mark.parametrize(
    ("reference", "text", "expected"),
    [
        ("the cat sat", "the hat sat down", (2, 3)),
        ("Well, it\u2019s \ufb01ne\u2014isn't it?", " well it's fine  isn't it", (0, 5)),
        ("we're 3.5% at -4", "were 35 at 4", (3, 4)),
        ("eight", "8.", (1, 1)),
        ("", "thank you", (2, 0)),
        ("a b", "", (2, 2)),
        ("...", "", (0, 0)),
        ("\u4f60\u597d\u3002ok", "\u4f60\u4eec ok", (1, 3)),  # Chinese, by its characters.
        ("\u0915\u093f\u0924\u093e\u092c", "\u0915\u0924\u092c", (1, 1)),  # Hindi keeps its vowel signs.
    ],
)
def test_word_errors_in_speech(reference, text, expected):
    assert score_text("wer", [reference], text, is_spoken=True) == expected


def test_a_written_text_keeps_its_case_and_punctuation():
    assert score_text("cer", ["Total:  9.50"], "total: 950\n", is_spoken=False) == (2, 11)
    assert [score_text("exact_match", ["A b."], "a b", spoken) for spoken in (False, True)] == [(0, 1), (1, 1)]


def test_only_error_rates_by_their_whole_names_are_lower_when_better():
    assert all(map(is_lower_better, ["wer", "noisy/cer", "loss"]))
    assert not any(map(is_lower_better, ["exact_match", "right_answer", "reward/wer", "dev/reward/cer"]))
    assert not any(map(is_lower_better, ["chrf", "f1", "rouge", "reward/low_perplexity", "dev/pass@4/no_loss"]))
    assert all(map(is_lower_better, ["reward/rmse", "reward/judge/unscored"]))  # A table's target may be `reward`.
