"""The id of a passage of a file: `owls.md#1`, `owls.md#2-9f3a1c` or `report.pdf#p3.1`."""

import hashlib
import re
from typing import NamedTuple

PASSAGE_ID = re.compile(r"(.+)#(?:p([1-9][0-9]{0,8})\.)?([1-9][0-9]{0,8})(?:-([0-9a-f]{6}))?", re.DOTALL)


class PassageId(NamedTuple):
    file: str
    page: int | None  # A PDF's page or a presentation's slide, from 1.
    number: int  # Within the page, or else the file, from 1.
    digest: str | None = None  # None if the passage is the whole page or file.

    def __str__(self) -> str:
        page = f"p{self.page}." if self.page else ""
        digest = f"-{self.digest}" if self.digest else ""
        return f"{self.file}#{page}{self.number}{digest}"


def parse_passage_id(text: str) -> PassageId | None:
    """The parts of a passage's id, or None if `text` is not one."""
    if not (match := PASSAGE_ID.fullmatch(text)):
        return None
    file, page, number, digest = match.groups()
    return PassageId(file, int(page) if page else None, int(number), digest)


def passage_digest(text: str) -> str:
    """Six hex digits that depend on the words of `text`, and not on the white space between them."""
    return hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:6]
