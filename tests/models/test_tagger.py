import itertools
import re

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoModelForTokenClassification, BertTokenizer, PreTrainedTokenizerFast, pipeline

import regraft
from regraft.data.shapes.entities import TaggedText, from_words
from regraft.inputs.words import WordEncoder
from regraft.models.tagger_scheme import Scheme

import tiny
from runs import close, train

TEXT = "  the cow's  in\tthe barnyard, naïve 北京 \U0001f600\ud83d."
BIO = ["O", "B-x", "I-x", "B-y", "I-y"]


def word_piece():
    letters = "abcdefghijklmnopqrstuvwxyz"
    vocabulary = [
        "[UNK]",
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *".,'北京",
        *letters,
        *(f"##{c}" for c in letters),
        "the",
    ]
    return BertTokenizer(vocab={token: index for index, token in enumerate(vocabulary)})


def sentence_piece():
    made = Tokenizer(models.Unigram([(piece, -1) for piece in ["<unk>", "▁the", *"▁acdehinorstvwyb.,'ï北京"]], 0))
    made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=made)


def published(folder, names):
    """A random token classifier, as transformers saves one."""
    tiny.network("bert", AutoModelForTokenClassification, id2label=dict(enumerate(names))).save_pretrained(folder)
    word_piece().save_pretrained(folder)
    return folder


def triples(entities, key="label"):
    return [(entity["start"], entity["end"], entity[key]) for entity in entities]


@pytest.mark.parametrize("tokenizer", [word_piece, sentence_piece, tiny.tokenizer])
def test_words_are_found_in_the_users_own_text_whatever_the_tokenizer(tokenizer):
    encoder, given = WordEncoder(tokenizer(), 64, False), from_words(["the", "", "cow's", " ", "北京"])
    found, kept = encoder.tokenize([TaggedText(TEXT), given], subwords=False)
    words = [TEXT[word.start : word.end] for word in found.words]
    assert (
        words[:11] == ["the", "cow", "'", "s", "in", "the", "barnyard", ",", "naïve", "北", "京"] and words[-1] == "."
    )
    assert [given.text[word.start : word.end] for word in kept.words] == ["the", "cow's", "北京"]


@pytest.mark.parametrize("repeats", [False, True])
def test_windows_read_each_token_once_and_away_from_a_cut(repeats):
    encoder = WordEncoder(tiny.tokenizer("bert"), 34, repeats)
    for length in range(100):
        windows = encoder.windows(ids := list(range(10, 10 + length)))
        assert [window.ids[position] for window in windows for position in window.reads] == ids
        assert all(len(window) <= 34 for window in windows)
        assert all(window.reads[-1] <= len(window) - 4 for window in windows[:-1])
        assert all(window.reads[0] >= 3 + 16 * repeats for window in windows[1:])


@pytest.mark.parametrize(
    ("names", "valid"), [(BIO, "(O|Bx(Ix)*|By(Iy)*)*"), (["O", "B-x", "I-x", "L-x", "U-x"], "(O|Ux|Bx(Ix)*Lx)*")]
)
def test_decoding_gives_the_best_of_all_valid_sequences(names, valid):
    scheme, paths = Scheme(names, begins_with_b=names == BIO), itertools.product(range(5), repeat=4)
    paths = [path for path in paths if re.fullmatch(valid, "".join(names[i] for i in path).replace("-", ""))]
    for logprobs in np.random.default_rng(0).normal(size=(50, 4, 5)):
        assert tuple(scheme.decode(logprobs)) == max(paths, key=lambda path: logprobs[range(4), path].sum())


def test_a_published_tagger_gives_the_pipelines_entities_by_each_words_first_token():
    model, texts = regraft.load(published("ner", BIO)), ["the cow's in the barnyard, said the owl.", "elk", ""]
    expected = pipeline("token-classification", "ner", aggregation_strategy=model.aggregation_strategy)(texts[:2])
    found = model.tag(texts)
    assert isinstance(model, regraft.Tagger) and found[0] and found[2] == []
    assert list(map(triples, found[:2])) == [triples(entities, "entity_group") for entities in expected]
    close([entity["score"] for entity in found[0]], [entity["score"] for entity in expected[0]])


@pytest.mark.parametrize("adapter", [{"adapter__rank": 2}, {}])
@pytest.mark.thinned(2)
def test_training_on_from_one_keeps_the_labels_that_it_knows(adapter):
    start = published("ner", ["O", "S-place", "B-place", "I-place", "E-place", "S-x"])
    model, _ = train(start, tiny.entities(8), task="tag", train__max_steps=1, train__learning_rate=0, **adapter)
    regraft.export("run", "out")
    old, new = (AutoModelForTokenClassification.from_pretrained(folder) for folder in (start, "out"))
    assert model.labels == list(new.config.id2label.values()) == ["O", "B-animal", "I-animal", "B-place", "I-place"]
    assert torch.equal(new.classifier.weight[[0, 3, 4]], old.classifier.weight[[0, 2, 3]])
    rows = [{"tokens": ["the", "cow"], "tags": ["DET", "NOUN"]}]
    again, _ = train("run", rows, "again", task="tag", train__max_steps=30, train__learning_rate=1e-2)
    assert again.tag_words([["the", "cow"]]) == [["DET", "NOUN"]]


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "mamba", "t5", "modernbert", "cohere", "deberta-v2", "lfm2", "bloom", "qwen3_moe"]
)
@pytest.mark.thinned(10)
def test_any_backbone_tags_by_what_follows_a_word_and_exports(backbone, kind):
    rows = [{"tokens": ["the", "cow", word], "tags": [f"B-{word}", "O", "O"]} for word in ("good", "bad")]
    model, _ = train(backbone(kind), rows, task="tag", train__max_steps=60, train__learning_rate=1e-2)
    regraft.export("run", "out")
    for tagger in (model, regraft.load("out")):
        assert tagger.tag_words([row["tokens"] for row in rows]) == [row["tags"] for row in rows]
    if model.head is None and not model.encoder.repeats:
        plain = pipeline("token-classification", "out", aggregation_strategy=model.aggregation_strategy)
        assert triples(plain("the cow bad"), "entity_group") == [(0, 3, "bad")]


@pytest.mark.thorough
def test_bert_base_ner_gives_the_pipelines_entities_and_reads_a_long_text():
    model, text = regraft.load("dslim/bert-base-NER"), "Wolfgang Schäuble of Siemens flew to Ouagadougou. "
    plain = pipeline("token-classification", "dslim/bert-base-NER", aggregation_strategy="first")
    short, long = model.tag([text, text * 20])
    assert triples(short) == triples(plain(text), "entity_group")
    assert [entity["text"] for entity in long] == ["Wolfgang Schäuble", "Siemens", "Ouagadougou"] * 20


def test_a_tagger_from_elsewhere_is_read_in_short_windows(backbone):
    folder = backbone("bert", auto=AutoModelForTokenClassification, id2label={0: "O", 1: "B-x", 2: "I-x"})
    assert (regraft.load(folder).max_length, regraft.load(folder, max_length=150).max_length) == (128, 150)
