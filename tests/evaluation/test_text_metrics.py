import pytest

from regraft.evaluation.result import is_lower_better
from regraft.evaluation.text_metrics import score_text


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
    assert score_text("wer", reference, text, is_spoken=True) == expected


def test_a_written_text_keeps_its_case_and_punctuation():
    assert score_text("cer", "Total:  9.50", "total: 950\n", is_spoken=False) == (2, 11)
    assert [score_text("exact_match", "A b.", "a b", is_spoken) for is_spoken in (False, True)] == [(0, 1), (1, 1)]


def test_only_error_rates_by_their_whole_names_are_lower_when_better():
    assert all(map(is_lower_better, ["wer", "noisy/cer", "loss"]))
    assert not any(map(is_lower_better, ["exact_match", "right_answer", "reward/wer", "dev/reward/cer"]))
