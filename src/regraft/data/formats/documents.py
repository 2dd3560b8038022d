"""A folder of documents as rows: each is a passage or a whole document, with an id that says where it is from."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from regraft.core.errors import DataError, SettingsError, require_extra, summarize
from regraft.core.progress import log
from regraft.data.formats.by_suffix import READERS
from regraft.data.records import Record, format_of, open_file, open_text
from regraft.data.settings import FileSettings

MAX_DOCUMENT_BYTES = 1 << 26
PASSAGE_BYTES = 1000  # About 220 tokens, in any script.
MARKDOWN = ("md", "markdown", "mdx")
HTML_BLOCKS = re.compile(
    "p|div|h[1-6r]|[uod]l|table|caption|pre|blockquote|section|article|header|footer|main|aside|title|details|summary"
    "|figure|figcaption|address|form|fieldset|legend|select|center"
)
HTML_LINES = ("br", "li", "tr", "dt", "dd", "option")
HTML_UNSEEN = "script, style, template, noscript, svg, nav, [hidden], [style*='display:none'], [style*='display: none']"
BESIDE_DATA = re.compile("readme|licen[cs]e|notice|changelog", re.IGNORECASE)
SPLIT = re.compile(r"(train|test|valid|validation|dev)[-.]")

Parts = Iterator[tuple[str, str]]  # What an id says of each, such as its page, and its text.


class WholeDocuments(FileSettings):
    """The settings of a reader for which each file is one row, and is not split into passages."""


def is_documents(source: object) -> bool:
    """A document, or a folder with more of them than of tables. One with a table that is named as a split is data."""
    if not isinstance(source, str | Path):
        return False
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path raises on long texts.
    if not os.path.isdir(path):  # noqa: PTH112
        return format_of(path) in DOCUMENT_READERS and os.path.isfile(path)  # noqa: PTH113
    documents = tables = 0
    for file in _files(path, Counter()):
        if format_of(file) in (*READERS, "arrow"):
            if file.suffix == ".arrow" or (SPLIT.match(file.name) and file.parent in (path, path / "data")):
                return False
            tables += 1
        documents += format_of(file) in DOCUMENT_READERS and not (
            file.parent == path and BESIDE_DATA.fullmatch(file.stem)
        )
    return documents > tables or not tables


def read_documents(source: str | Path, settings: FileSettings, is_alone: bool = True) -> Iterator[Record]:
    """Unless it `is_alone`, its ids begin with its own name."""
    root, passed = Path(source).expanduser(), Counter[str]()
    size, files, passages = settings.passage_length or PASSAGE_BYTES, 0, 0
    is_whole = isinstance(settings, WholeDocuments)
    if is_whole:
        _check_whole(root, settings)
    for path in _files(root, passed) if root.is_dir() else [root]:
        known = path.relative_to(root if root.is_dir() else root.parent) if is_alone else path
        name, kind = os.fsencode(known.as_posix()).decode(errors="backslashreplace"), format_of(path)
        if kind not in DOCUMENT_READERS:
            passed[f".{kind}" if kind else "with no ending"] += 1
            continue
        try:
            parts = _read(path, settings)
        except SettingsError:
            passed[".pdf, which needs the `pdf` extra"] += 1
            continue
        except DataError as problem:
            yield Record(str(path), {"id": name, "text": None}, str(problem))
            continue
        rows = _as_one_row(name, parts) if is_whole else _as_passages(name, parts, size, kind)
        yield from (Record(str(path), row) for row in rows)
        passed["with no text"] += not rows
        files, passages = files + bool(rows), passages + len(rows)
    others = ", ".join(f"{count:,} {reason}" for reason, count in (+passed).most_common())
    if not files:
        kinds = ", .".join(DOCUMENT_READERS)
        raise DataError(f"{source} has no documents to read (.{kinds})." + f" Passed by: {others:.300}." * bool(others))
    log.info("Read %s files as %s.", f"{files:,}", "documents" if is_whole else f"{passages:,} passages")
    if others:
        log.warning("Passed by %s files: %.300s.", f"{passed.total():,}", others)


def _check_whole(root: Path, settings: FileSettings) -> None:
    if settings.passage_length:
        raise SettingsError("data.passage_length has no effect here, since each document is read whole.")
    names = sorted(path.name for path in root.iterdir()) if root.is_dir() else []
    splits = {found[1]: name for name in names if (found := SPLIT.match(f"{name}."))}
    if "train" in splits and len(splits) > 1:
        raise DataError(f"{root} holds several splits: {', '.join(splits.values())}. Name the file or folder of one.")


def _as_one_row(name: str, parts: list[tuple[str, str]]) -> list[dict[str, str]]:
    text = "\n\n".join(text for _, text in parts)
    return [{"id": name, "text": text}] if text.strip() else []


def _as_passages(name: str, parts: list[tuple[str, str]], size: int, kind: str) -> list[dict[str, str]]:
    return [
        {"id": f"{name}#{part}{number}", "text": passage}
        for part, text in parts
        for number, passage in enumerate(_passages(text, size, kind), 1)
    ]


def _files(root: Path, passed: Counter[str]) -> Iterator[Path]:
    """In the same order on every machine. A folder that is passed by counts as one."""
    for folder, folders, names in os.walk(root, onerror=lambda error: passed.update(["folders that cannot be read"])):
        kept: list[str] = []
        for name in sorted([*folders, *names]):
            path = Path(folder, name)
            if name.startswith((".", "~$", "__MACOSX")):
                passed["hidden"] += 1
            elif path.is_file():
                yield path
            elif path.is_dir() and not path.is_symlink():
                kept.append(name)
            else:
                passed["links to folders, or not plain files"] += 1
        folders[:] = kept


def _read(path: Path, settings: FileSettings) -> list[tuple[str, str]]:
    try:
        with open_file(path, "rb") as file:
            if file.seek(MAX_DOCUMENT_BYTES) and file.read(1):
                raise DataError(f"it is over the limit of {MAX_DOCUMENT_BYTES >> 20} MB")
        parts = list(DOCUMENT_READERS[format_of(path)](path, settings))
    except UnicodeError:
        raise DataError(f"it is not {settings.encoding.upper()} text (see data.encoding)") from None
    except (DataError, SettingsError):
        raise
    except Exception as error:  # A parser may fail in any way on a damaged file.
        raise DataError(f"it cannot be read ({getattr(error, 'strerror', None) or summarize(error)})") from None
    if format_of(path) != "pdf" and "\0" in parts[0][1]:
        raise DataError(f"it is not {settings.encoding.upper()} text (see data.encoding)")
    return parts


def _passages(text: str, size: int, kind: str) -> list[str]:
    """At headings if it can, else at paragraphs, lines, sentences or words."""
    from semantic_text_splitter import MarkdownSplitter, TextSplitter

    encoded = re.sub(r"\r\n?", "\n", text).encode(errors="replace")
    text = encoded.decode()
    characters = max(size * len(text) // max(len(encoded), 1), 1)
    splitter = (MarkdownSplitter if kind in MARKDOWN else TextSplitter)(characters)
    return _joined(splitter.chunks(text), characters)


def _joined(passages: list[str], size: int) -> list[str]:
    """A heading that the splitter left alone goes with what follows it."""
    kept: list[str] = []
    for passage in passages:
        kept.append(f"{kept.pop()}\n\n{passage}" if kept and len(kept[-1]) < size // 8 else passage)
    return kept


def _plain(path: Path, settings: FileSettings) -> Parts:
    with open_text(path, settings) as file:
        yield "", file.read()


def _html(path: Path, settings: FileSettings) -> Parts:
    """Without markup, scripts or menus. A page names its own encoding."""
    from bs4 import BeautifulSoup
    from bs4.element import NavigableString

    with open_file(path, "rb") as file:
        encoding = None if settings.encoding == "utf-8" else settings.encoding
        page: Any = BeautifulSoup(file, "html.parser", from_encoding=encoding)
    for unseen in page.select(HTML_UNSEEN):
        unseen.extract()
    verbatim = {id(own) for block in page("pre") for own in block.descendants}
    pieces = []
    for node in page.descendants:
        if any(HTML_BLOCKS.fullmatch(own.name or "") for own in (node, node.previous_sibling) if own is not None):
            pieces.append("\n\n")
        if type(node) is NavigableString:
            pieces.append(node if id(node) in verbatim else re.sub(r"\s+", " ", node))
        else:
            pieces.append("\n" if node.name in HTML_LINES else " " if node.name in ("td", "th") else "")
    yield "", re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m) +$|^ (?! )", "", "".join(pieces)))


def _pdf(path: Path, settings: FileSettings) -> Parts:
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # It tells of every flaw that it gets past.
    reader = require_extra("pypdf", "pdf").PdfReader
    with open_file(path, "rb") as file:
        yield from ((f"p{number}.", page.extract_text()) for number, page in enumerate(reader(file).pages, 1))


DOCUMENT_READERS: dict[str, Callable[[Path, FileSettings], Parts]] = {
    **dict.fromkeys(("txt", "text", "rst", *MARKDOWN), _plain),
    **dict.fromkeys(("html", "htm", "xhtml"), _html),
    "pdf": _pdf,
}
