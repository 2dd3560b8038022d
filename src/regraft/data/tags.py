"""Tags for words, in any usual scheme, and the entities that they stand for."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from regraft.core.errors import DataError

OUTSIDE = "O"
UNTYPED = "entity"  # The label where the tags are only B, I and O.
MARKS = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}  # BILOU and BMES, as BIOES.
MARKED_TAGS = (
    re.compile(r"(?P<mark>[BIMELSU])(?:[-_](?P<label>.+))?", re.IGNORECASE),
    re.compile(r"(?P<label>.+)-(?P<mark>[BIMELSU])"),
)


class Tag(NamedTuple):
    mark: str  # B, I, E, S or O: the word begins an entity, is inside one, ends one, is a whole one, or is in none.
    label: str


def parse_marked(name: str) -> Tag | None:
    """The tag, if its name is O or has a mark, as B-PER has."""
    if name.upper() == OUTSIDE:
        return Tag(OUTSIDE, "")
    match = next(filter(None, (pattern.fullmatch(name) for pattern in MARKED_TAGS)), None)
    return Tag(MARKS[match["mark"].upper()], match["label"] or UNTYPED) if match else None


def parse_tags(names: Collection[str]) -> dict[str, Tag]:
    """What each tag of a data set or a model means, which only all of them together can tell.

    Plain tags beside O are IO without the mark, so equal neighbours are one entity. Without O, as for parts of speech,
    each word is its own.
    """
    marked = {name: tag for name in names if (tag := parse_marked(name))}
    if len(marked) == len(names):
        return marked
    if with_mark := next((name for name in sorted(names) if name.startswith(("B-", "I-"))), None):
        plain = min(name for name in names if name not in marked)
        raise DataError(f"The tag {plain!r:.40} has no mark such as B- or I-, and {with_mark!r:.40} has one.")
    mark = "I" if OUTSIDE in names else "S"
    return {name: Tag(OUTSIDE, "") if name == OUTSIDE else Tag(mark, name) for name in names}


def continues(previous: Tag, tag: Tag) -> bool:
    return previous.mark in "BI" and tag.mark in "IE" and previous.label == tag.label


def entities_of(tags: Sequence[Tag]) -> list[tuple[int, int, str]]:
    """Each entity's first word, the word after its last, and its label. As in seqeval, any tag but O may begin one."""
    entities: list[tuple[int, int, str]] = []
    for index, tag in enumerate(tags):
        if tag.mark != OUTSIDE:
            first = entities.pop()[0] if index and continues(tags[index - 1], tag) else index
            entities.append((first, index + 1, tag.label))
    return entities


def bio_names(labels: Iterable[str]) -> list[str]:
    return [OUTSIDE, *(f"{mark}-{label}" for label in sorted(labels) for mark in "BI")]
