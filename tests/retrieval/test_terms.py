# ruff: noqa: RUF001
import unicodedata
from collections import Counter

import pytest

from regraft import SettingsError
from regraft.retrieval.terms import check_language, document_terms, query_terms

# For each language, a query, the passage that holds its word in another form or with no space around it, and another.
SAMPLES = {
    "english": ("sleeping", "Owls sleep in the hollow trees of the forest.", "The train leaves at eight."),
    "german": ("Baum", "Die Eulen schlafen tagsüber in hohlen Bäumen.", "Der Zug fährt jeden Morgen um acht Uhr."),
    "french": ("cheval", "Les chevaux dorment debout dans la prairie.", "Le train part tous les jours à huit heures."),
    "turkish": ("IŞIK", "Şehrin ışıkları gece boyunca açık kalıyor.", "Tren her sabah sekizde kalkıyor."),
    "russian": ("дерево", "Совы спят днём на деревьях.", "Поезд уходит каждый день."),
    "greek": ("ΔΡΟΜΟΣ", "Οι δρόμοι είναι άδειοι.", "Βρέχει πολύ σήμερα."),
    "arabic": ("مكتبة", "ذهب الولد إلى الْمَكْتَبَةِ صباحا", "يغادر القطار في الثامنة"),
    "hindi": ("किताब", "मेज़ पर कई किताबें रखी हैं।", "गाड़ी आठ बजे जाती है।"),
    "bengali": ("বাড়ি", "আমি আজ বাড়িতে থাকব।", "ট্রেন আটটায় ছাড়ে।"),
    "hebrew": ("ספרייה", "הילד הלך לספרייה בבוקר", "הרכבת יוצאת בשמונה"),
    "chinese": ("猫", "白天猫头鹰在树洞里睡觉。", "火车每天早上八点从北站出发。"),
    "japanese": ("コーヒー", "毎朝ｺｰﾋｰを飲みます。", "電車は八時に出発します。"),
    "korean": ("부엉이가", "부엉이는 낮에 나무에서 잔다.", "기차는 여덟 시에 떠난다."),
    "thai": ("นกฮูก", "ตอนกลางวันนกฮูกนอนในโพรงไม้", "รถไฟออกตอนแปดโมง"),
    "lao": ("ປຶ້ມ", "ເດັກອ່ານປຶ້ມໃໝ່", "ຂ້ອຍກິນເຂົ້າ"),
    "khmer": ("សៀវភៅ", "ក្មេងអានសៀវភៅថ្មី", "គាត់ទៅផ្សារ"),
    "burmese": ("ခွေး", "ခွေးကအိပ်နေတယ်", "ရထားထွက်ပြီ"),
}


def matches(query, passages, language=None):
    """How many of the query's terms each passage has."""
    languages, terms = zip(*(document_terms(passage, language) for passage in passages), strict=True)
    assert all(term.split() == [term] for passage in terms for term in passage)
    return [sum(term in passage for term in query_terms(query, Counter(languages))) for passage in terms]


@pytest.mark.parametrize("language", SAMPLES)
def test_a_word_finds_its_passage_in_its_own_language_and_among_all(language):
    query, right, wrong = SAMPLES[language]
    others = [passage for _, *passages in SAMPLES.values() for passage in passages if passage != right]
    for corpus in ([wrong], others):
        found, *rest = matches(query, [right, *corpus])
        assert found > max(rest)


@pytest.mark.parametrize("language", [None, "none", "english"])
@pytest.mark.parametrize(
    ("query", "written"),
    [
        ("certificate", "certi\N{LATIN SMALL LIGATURE FI}cate"),
        ("reimbursement", "reim\N{SOFT HYPHEN}burse\N{SOFT HYPHEN}ment"),
        ("crème", unicodedata.normalize("NFD", "crème")),
        ("usb3", "".join(chr(ord(char) + 0xFEE0) for char in "USB3")),  # In full width.
        ("2024", "٢٠٢٤"),
        ("strasse", "Straße"),
        ("istanbul", "İSTANBUL"),
        ("widget", "Widget™"),
        ("urgent", "_urgent_"),
        ("python", "我用Python写"),
        ("IT", "IT"),
    ],
)
def test_a_word_is_found_however_it_is_written(query, written, language):
    assert matches(query, [f"See {written} here \ud83d", "See nothing here", ""], language) == [1, 0, 0]


@pytest.mark.parametrize(
    ("query", "right", "wrong"),
    [
        ("type 1", "Type 1 diabetes affects 2 of them.", "Type 2 diabetes affects 1 of them."),
        ("vitamin C", "Keep vitamin C cool.", "Keep vitamin D at 5 °C."),
        ("vitamin a", "Vitamin A is a nutrient.", "Give the vitamin a try."),
        ("python 3.11", "It needs Python 3.11.", "It needs Python 3.12 and 11 files."),
    ],
)
def test_letters_and_numbers_tell_passages_apart(query, right, wrong):
    found, other = matches(query, [right, wrong])
    assert found > other


def test_a_word_counts_once_in_a_passage_of_each_language():
    passages = [
        "The information is kept in the library of the town.",
        "Die Information liegt in der Bibliothek der Stadt.",
        "Cette information se trouve dans la bibliothèque de la ville.",
    ]
    assert [document_terms(passage, None)[0] for passage in passages] == ["english", "german", "french"]
    assert matches("information", passages) == [1, 1, 1]


def test_a_passage_too_short_to_tell_is_read_as_english():
    assert [document_terms(text, None)[0] for text in ("Invoices", "type 2 diabetes", "", "12")] == ["english"] * 4


def test_stray_passages_add_no_stop_words_and_no_stems_to_a_sentence_but_are_found():
    query, strays = "What is the death rate of the patients in these studies?", {"english": 999, "german": 1}
    assert query_terms(query, strays) == ["what", "death", "rate", "patient", "studi"]
    assert "eul" in query_terms("Eulen", strays)
    assert "baum" in query_terms("What does the report say about the word Bäumen?", strays)


def test_one_languages_stop_word_is_kept_for_another():
    assert "war" in query_terms("civil war", {"english": 5, "german": 5})
    assert query_terms("Das war gut", {"german": 5}) == ["gut"]


def test_a_given_language_is_not_detected_and_none_changes_no_word():
    assert document_terms("The Häuser", "german") == ("german", ["the", "haus"])
    assert document_terms("The owls", "none") == ("none", ["the", "owls"])
    assert query_terms("The owls", {"none": 3}) == ["the", "owls"]
    with pytest.raises(SettingsError, match=r"language must be one of: none, .*german"):
        check_language("klingon")
