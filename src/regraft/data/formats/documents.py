"""Reads a folder of documents as rows. Each is a passage or a whole document, with an id that names its file."""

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
from regraft.data.formats.cutting import cut_passages
from regraft.data.formats.passage_ids import PassageId, passage_digest
from regraft.data.media.contents import kind_of_file
from regraft.data.records import Record, format_of, is_larger_than, open_file, open_text
from regraft.data.settings import FileSettings

MAX_DOCUMENT_BYTES = 1 << 26
MARKDOWN = ("md", "markdown", "mdx")
HTML_BLOCKS = re.compile(
    "p|div|h[1-6r]|[uod]l|table|caption|pre|blockquote|section|article|header|footer|main|aside|title|details|summary"
    "|figure|figcaption|address|form|fieldset|legend|select|center"
)
HTML_LINES = ("br", "li", "tr", "dt", "dd", "option")
HTML_HIDDEN = "script, style, template, noscript, svg, nav, [hidden], [style*='display:none'], [style*='display: none']"
NOT_CONTENT = re.compile("readme|licen[cs]e|notice|changelog", re.IGNORECASE)
SPLIT_PREFIX = re.compile(r"(train|test|valid|validation|dev)[-.]")

Sections = Iterator[tuple[int | None, str]]  # Each page's number and text.


class WholeDocuments(FileSettings):
    """Settings that inherit from this read each file as one row, rather than as passages."""


def is_documents(source: object) -> bool:
    """Whether `source` is a document, or a folder with more documents than tables and none named as a split."""
    if not isinstance(source, str | Path):
        return False
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path raises on long texts.
    if not os.path.isdir(path):  # noqa: PTH112
        return bool(format_of(path) in DOCUMENT_READERS or kind_of_file(path)) and os.path.isfile(path)  # noqa: PTH113
    documents = tables = 0
    for file in _walk_files(path, Counter()):
        if format_of(file) in (*READERS, "arrow"):
            if file.suffix == ".arrow" or (SPLIT_PREFIX.match(file.name) and file.parent in (path, path / "data")):
                return False
            tables += 1
        elif format_of(file) in DOCUMENT_READERS and not (file.parent == path and NOT_CONTENT.fullmatch(file.stem)):
            documents += 1
    return documents > tables or not tables


def read_documents(source: str | Path, settings: FileSettings, is_only_source: bool = True) -> Iterator[Record]:
    """Read documents as rows. Ids are paths relative to `source`, prefixed with it if there are other sources."""
    root, skipped = Path(source).expanduser(), Counter[str]()
    files, passages, is_whole = 0, 0, isinstance(settings, WholeDocuments)
    if is_whole:
        _check_whole_documents(root, settings)
    for path in _walk_files(root, skipped) if root.is_dir() else [root]:
        id_path = path.relative_to(root if root.is_dir() else root.parent) if is_only_source else path
        name, kind = os.fsencode(id_path.as_posix()).decode(errors="backslashreplace"), format_of(path)
        if (media_kind := kind_of_file(path)) and settings.media.takes(media_kind):
            yield Record(str(path), {"id": name, media_kind: str(path.absolute())})
            files, passages = files + 1, passages + 1
            continue
        if kind not in DOCUMENT_READERS:
            skipped[f".{kind}" if kind else "with no ending"] += 1
            continue
        try:
            sections = _read(path, settings)
        except SettingsError:
            skipped[".pdf, which needs the `pdf` extra"] += 1
            continue
        except DataError as problem:
            yield Record(str(path), {"id": name, "text": None}, str(problem))
            continue
        rows = _rows(name, sections, settings, kind)
        yield from (Record(str(path), row) for row in rows)
        if rows:
            files, passages = files + 1, passages + len(rows)
        else:
            skipped["with no text"] += 1
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())
    if not files:
        detail = f" Skipped: {reasons:.300}." if reasons else ""
        raise DataError(f"{source} has no documents to read (.{', .'.join(DOCUMENT_READERS)}).{detail}")
    log.info("Read %s files as %s.", f"{files:,}", "documents" if is_whole else f"{passages:,} passages")
    if reasons:
        log.warning("Skipped %s files: %.300s.", f"{skipped.total():,}", reasons)


def _check_whole_documents(root: Path, settings: FileSettings) -> None:
    if settings.passage_length:
        raise SettingsError("data.passage_length has no effect here, since each document is read whole.")
    names = sorted(path.name for path in root.iterdir()) if root.is_dir() else []
    splits = {match[1]: name for name in names if (match := SPLIT_PREFIX.match(f"{name}."))}
    if "train" in splits and len(splits) > 1:
        raise DataError(f"{root} holds several splits: {', '.join(splits.values())}. Name the file or folder of one.")


def _rows(name: str, sections: list[tuple[int | None, str]], settings: FileSettings, kind: str) -> list[dict[str, str]]:
    if isinstance(settings, WholeDocuments):
        text = "\n\n".join(text for _, text in sections)
        return [{"id": name, "text": text}] if text.strip() else []
    rows = []
    for page, text in sections:
        text = re.sub(r"\r\n?", "\n", text).encode(errors="replace").decode()
        passages = cut_passages(text, kind in MARKDOWN, settings)
        for number, passage in enumerate(passages, 1):
            digest = passage_digest(passage) if len(passages) > 1 else None
            rows.append({"id": str(PassageId(name, page, number, digest)), "text": passage})
    return rows


def _walk_files(root: Path, skipped: Counter[str]) -> Iterator[Path]:
    """Yield the files in sorted order, and count what is `skipped`. A skipped folder counts as one file."""
    for folder, folders, names in os.walk(root, onerror=lambda error: skipped.update(["folders that cannot be read"])):
        subfolders: list[str] = []
        for name in sorted([*folders, *names]):
            path = Path(folder, name)
            if name.startswith((".", "~$", "__MACOSX")):
                skipped["hidden"] += 1
            elif path.is_file():
                yield path
            elif path.is_dir() and not path.is_symlink():
                subfolders.append(name)
            else:
                skipped["links to folders, or not plain files"] += 1
        folders[:] = subfolders


def _read(path: Path, settings: FileSettings) -> list[tuple[int | None, str]]:
    try:
        if is_larger_than(path, MAX_DOCUMENT_BYTES):
            raise DataError(f"it is over the limit of {MAX_DOCUMENT_BYTES >> 20} MB")
        sections = list(DOCUMENT_READERS[format_of(path)](path, settings))
        if format_of(path) != "pdf" and "\0" in sections[0][1]:
            raise UnicodeError
    except UnicodeError:
        raise DataError(f"it is not {settings.encoding.upper()} text (see data.encoding)") from None
    except (DataError, SettingsError):
        raise
    except Exception as error:  # A parser may fail in any way on a damaged file.
        raise DataError(f"it cannot be read ({getattr(error, 'strerror', None) or summarize(error)})") from None
    return sections


def _read_text(path: Path, settings: FileSettings) -> Sections:
    with open_text(path, settings) as file:
        yield None, file.read()


def _read_html(path: Path, settings: FileSettings) -> Sections:
    """The page's text without markup, scripts or menus. By default, the page's declared encoding is used."""
    from bs4 import BeautifulSoup
    from bs4.element import NavigableString

    with open_file(path, "rb") as file:
        encoding = None if settings.encoding == "utf-8" else settings.encoding
        page: Any = BeautifulSoup(file, "html.parser", from_encoding=encoding)
    for hidden in page.select(HTML_HIDDEN):
        hidden.extract()
    verbatim = {id(element) for block in page("pre") for element in block.descendants}
    pieces = []
    for node in page.descendants:
        if any(HTML_BLOCKS.fullmatch(tag.name or "") for tag in (node, node.previous_sibling) if tag is not None):
            pieces.append("\n\n")
        if type(node) is NavigableString:
            pieces.append(node if id(node) in verbatim else re.sub(r"\s+", " ", node))
        else:
            pieces.append("\n" if node.name in HTML_LINES else " " if node.name in ("td", "th") else "")
    yield None, re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m) +$|^ (?! )", "", "".join(pieces)))


def _read_pdf(path: Path, settings: FileSettings) -> Sections:
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # It warns of every flaw that it recovers from.
    reader = require_extra("pypdf", "pdf").PdfReader
    with open_file(path, "rb") as file:
        yield from ((number, page.extract_text()) for number, page in enumerate(reader(file).pages, 1))


DOCUMENT_READERS: dict[str, Callable[[Path, FileSettings], Sections]] = {
    **dict.fromkeys(("txt", "text", "rst", *MARKDOWN), _read_text),
    **dict.fromkeys(("html", "htm", "xhtml"), _read_html),
    "pdf": _read_pdf,
}
