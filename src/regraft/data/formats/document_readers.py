"""Turns the bytes of a plain text, a web page or a PDF into text. The libraries are imported late, to start quickly."""

import codecs
import logging
import re
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from regraft.core.errors import DataError
from regraft.data.formats.typesetting import exponent_mark, mend_broken_words, ordinary_spelling
from regraft.data.records import open_file
from regraft.data.settings import FileSettings

MAX_DOCUMENT_BYTES = 1 << 26
HTML_LEFT_OUT = (
    "title, script, style, template, noscript, svg, nav, img, iframe, video, audio, rt, rp, dialog:not([open]), "
    "body [hidden]:not([hidden='until-found'])"
)
HIDING_STYLE = re.compile(r"(?<![\w-])(display\s*:\s*none|visibility\s*:\s*hidden)", re.IGNORECASE)
# Markdown would put marks around these, also within a word.
HTML_INLINE = ["a", "b", "strong", "i", "em", "u", "ins", "mark", "font", "abbr", "cite", "dfn", "var"]


class Page(NamedTuple):
    number: int | None  # Of a PDF's page or a slide. Any other document is one page with no number.
    text: str
    is_markdown: bool = False


def check_document_size(size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise DataError(f"it is, or unpacks to, over the limit of {MAX_DOCUMENT_BYTES >> 20} MB")


def read_document_bytes(path: Path) -> bytes:
    with open_file(path, "rb") as file:
        content: bytes = file.read(MAX_DOCUMENT_BYTES + 1)
    check_document_size(len(content))
    return content


def read_text(content: bytes, settings: FileSettings) -> list[Page]:
    """Decode by the byte-order mark, else as UTF-8, else by `data.encoding`. No guess is taken."""
    from bs4 import UnicodeDammit

    given = codecs.lookup(settings.encoding).name
    may_pass_as_utf8 = given.startswith(("utf-16", "utf-32", "iso2022"))
    encodings = [given, "utf-8"] if may_pass_as_utf8 else ["utf-8", given]
    is_empty = content in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # Alone, it is not known as a mark.
    decoded = UnicodeDammit(b"" if is_empty else content, user_encodings=encodings)
    text = decoded.unicode_markup or ""
    problem = f"it is not {settings.encoding.upper()} text"
    if text and decoded.original_encoding not in (*encodings, decoded.detector.sniffed_encoding):
        raise DataError(f"{problem} (name its encoding, as in data.encoding=cp1252)")
    if "\0" in text:
        raise DataError(f"{problem}: it has NUL characters (if it is UTF-16, set data.encoding=utf-16-le)")
    return [Page(None, text)]


def read_markdown(content: bytes, settings: FileSettings) -> list[Page]:
    return [page._replace(is_markdown=True) for page in read_text(content, settings)]


def read_html(content: bytes, settings: FileSettings) -> list[Page]:
    """What a browser shows of the page, without its menus, as Markdown."""
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
    from selectolax.lexbor import LexborHTMLParser
    from w3lib.encoding import html_to_unicode

    html = html_to_unicode(None, content)[1]
    if "\0" in html:
        raise DataError("it is not text")
    if re.search(r"<\?xml|www\.w3\.org/1999/xhtml", html[:1024]):  # To HTML, `<script/>` would hide all that follows.
        html = re.sub(r"<(script|title|style|textarea|iframe)\b([^<>]*)/>", r"<\1\2></\1>", html)
    tree = LexborHTMLParser(html)
    title = " ".join(word for node in tree.css("head > title") for word in node.text().split())
    hidden = [node for node in tree.css("body [style]") if HIDING_STYLE.search(node.attributes["style"] or "")]
    for node in (*tree.css(HTML_LEFT_OUT), *hidden):
        node.remove(recursive=False)
    for node in tree.css("[style], [hidden]"):  # The converter would hide more, such as a body that a script shows.
        node.attrs["style"] = node.attrs["hidden"] = ""
        del node.attrs["hidden"]
    for node in tree.css("sup"):
        node.insert_before(exponent_mark(node.text()))
    tree.unwrap_tags(HTML_INLINE)
    keep_all = PreprocessingOptions(enabled=False)
    options = ConversionOptions(preprocessing=keep_all, extract_metadata=False, compact_tables=True)
    converted = convert(tree.html or "", options)
    if converted.warnings:  # It has left something out.
        raise DataError(f"it cannot be read ({converted.warnings[0].message})")
    return [Page(None, ordinary_spelling(f"{title}\n\n{converted.content or ''}".strip()), is_markdown=True)]


def read_pdf(content: bytes, settings: FileSettings) -> list[Page]:
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # It warns of every flaw that it recovers from.
    try:
        texts = [ordinary_spelling(page.extract_text()) for page in PdfReader(BytesIO(content)).pages]
    except FileNotDecryptedError:
        raise DataError("it needs a password") from None
    return [Page(number, text) for number, text in enumerate(mend_broken_words(texts), 1)]
