import gzip
import os
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pdfs import pdf_of

from regraft.core.errors import DataError
from regraft.data.formats import document_readers, documents
from regraft.data.formats.cutting import cut_passages
from regraft.data.formats.passage_ids import passage_digest
from regraft.data.settings import ReadingSettings, TokenLimit
from regraft.retrieval.corpus import read_corpus

import tiny

PAGE = """<!doctype html><html><head><meta charset="windows-1252"><title>Caf\xe9</title><style>p {top: 0}</style>
</head><body><nav>Home</nav><!-- hidden --><script>alert(1)</script><h1>Owls</h1>They <b>sl</b>eep &amp;
   hunt.<ul><li>one<li>two</ul><table><tr><td>a</td><td>b</td></tr></table><pre>if x:
    y</pre></body></html>"""


def write(files):
    for name, content in files.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(source="docs", **settings):
    return dict(read_corpus(source, ReadingSettings(**settings)))


def test_each_kind_of_file_gives_its_text_and_the_others_are_counted(caplog):
    write(
        {"a.TXT": "\ufeffone\r\ntwo\r\n", "sub/b.md.gz": gzip.compress(b"# B\n\ntext"), "c.html": PAGE.encode("cp1252")}
    )
    write({"empty.md": " \n", "x.png": b"\x89", "y.png": b"", ".git/HEAD.txt": "no", "Makefile": "no", "t.csv": "a"})
    write({"d.pdf": pdf_of("First page", "", "Third page")})
    Path("docs/loop").symlink_to(".")
    os.mkfifo("docs/pipe.txt")
    assert read() == {
        "a.TXT#1": "one\ntwo",
        "c.html#1": "Café\n\n# Owls\n\nThey sleep &\nhunt.\n\n- one\n- two\n\n"
        "| a | b |\n| --- | --- |\n\n```\nif x:\n    y\n```",
        "d.pdf#p1.1": "First page",
        "d.pdf#p3.1": "Third page",
        "sub/b.md.gz#1": "# B\n\ntext",
    }
    assert "Skipped 7 files" in caplog.text and "2 .png" in caplog.text and "1 with no text" in caplog.text
    assert read("docs/a.TXT") == {"a.TXT#1": "one\ntwo"}


def test_passages_end_at_natural_breaks_and_a_heading_stays_with_its_text():
    sentence = "The owl sleeps in the barn all day. "
    write({"a.md": f"# Guide\n\n## One\n\n{sentence * 9}\n\n## Two\n\n{sentence * 2}", "b.txt": "猫在屋里睡觉。" * 40})
    passages = read(passage_length=200)
    ids, texts = [*passages], [*passages.values()]
    assert ids[:3] == [f"a.md#{number}-{passage_digest(texts[number - 1])}" for number in (1, 2, 3)]
    assert texts[0].startswith("# Guide\n\n## One\n\nThe")
    assert texts[2].startswith("## Two") and all(text.endswith((".", "。")) for text in passages.values())
    assert max(len(text.encode()) for text in passages.values()) <= 200 * 9 / 8


@given(st.text(st.sampled_from("ab .\n#`-|猫é😀"), max_size=300), st.integers(1, 90), st.sampled_from(["md", "txt"]))
def test_nothing_but_white_space_is_lost(text, size, kind):
    limit = TokenLimit(lambda piece: len(piece.encode()), size + 3, size + 3)
    by_tokens = cut_passages(text, kind == "md", ReadingSettings().with_token_limit(lambda: limit))
    assert all(limit.count(passage) <= limit.most for passage in by_tokens)
    for passages in (by_tokens, cut_passages(text, kind == "md", ReadingSettings(passage_length=size))):
        assert "".join("".join(passages).split()) == "".join(text.split())


@pytest.mark.parametrize("is_markdown", [False, True])
def test_a_long_line_is_cut_a_window_at_a_time_and_no_word_is_split(is_markdown):
    words, counted = [f"word{number}" for number in range(20_000)], []
    limit = TokenLimit(lambda piece: counted.append(len(piece)) or len(piece.split()), 20, 20)
    passages = cut_passages(" ".join(words), is_markdown, ReadingSettings().with_token_limit(lambda: limit))
    assert [word for passage in passages for word in passage.split()] == words
    assert {len(passage.split()) for passage in passages[:-1]} == {18} and max(counted) <= 240


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.txt", "café".encode("cp1252"), "not UTF-8"),
        ("b.txt", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("b.pdf", b"%PDF-1.4 and no more", "cannot be read"),
        ("b.docx", b"\xd0\xcf\x11\xe0 an OLE file", "needs a password, is damaged"),
        ("b.html", b"\x89PNG\0\0", "not text"),
        ("b.txt.gz", gzip.compress(b"a" * 3000, mtime=0), "over the limit"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_or_skipped(monkeypatch, caplog, name, content, message):
    monkeypatch.setattr(document_readers, "MAX_DOCUMENT_BYTES", 2000)
    write({"a.txt": "fine", name: content})
    with pytest.raises(DataError, match=f"{name}: .*{message}.*data.bad_rows=skip"):
        read()
    assert read(bad_rows="skip") == {"a.txt#1": "fine"} and "Skipped 1 bad rows" in caplog.text


def test_a_data_set_with_a_readme_is_no_folder_of_documents_and_one_with_nothing_is_refused():
    write({"x.png": b"x"})
    with pytest.raises(DataError, match=r"no documents to read.*1 \.png"):
        read()
    write({"README.md": "About the rows"})
    assert read() == {"README.md#1": "About the rows"}
    tiny.write_jsonl(Path("docs/train.jsonl"), [{"id": 7, "text": "a row"}])
    write({"notes.md": "Of the rows", "more.md": "Of the rows"})
    assert not documents.is_documents("docs")
    Path("docs/train.jsonl").rename("docs/corpus.jsonl")
    assert [*read()] == ["README.md#1", "more.md#1", "notes.md#1"]


def test_ids_tell_folders_apart_and_are_text_whatever_a_files_name():
    write({"a/index.md": "one", "b/index.md": "two", os.fsdecode(b"c/caf\xe9.txt"): "three"})
    assert [*read(["docs/a", "docs/b", "docs/c"])] == [
        "docs/a/index.md#1",
        "docs/b/index.md#1",
        "docs/c/caf\\xe9.txt#1",
    ]


@pytest.mark.parametrize(
    "tables", [["train-times.csv"], ["a.csv", "b.tsv", "sub/c.xlsx"], ["test.csv"], ["settings.json", "a.csv"]]
)
def test_tables_among_documents_do_not_displace_them_and_are_named(caplog, tables):
    write({"owls.md": "Owls", "cats.md": "Cats"} | dict.fromkeys(tables, "text\nGreat\n"))
    assert read() == {"cats.md#1": "Cats", "owls.md#1": "Owls"}
    assert all(name in caplog.text for name in tables)


def test_the_documents_that_a_data_set_leaves_out_are_told_of(caplog):
    write({"notes.md": "Of the rows", "README.md": "About", "train.jsonl": '{"text": "a row"}\n'})
    assert read() == {"1": "a row"} and "its 1 documents, such as notes.md, are not" in caplog.text


def test_predict_writes_a_folders_passages_with_their_ids(backbone, cli):
    write({"a.md": "the cat", "b.txt": "the dog"})
    assert cli("predict", backbone("bert"), "docs", "task=embed", "-o", "out.parquet")[0] == 0
    table = pd.read_parquet("out.parquet")
    assert ([*table], [*table["id"]]) == (["id", "text", "embedding"], ["a.md#1", "b.txt#1"])
