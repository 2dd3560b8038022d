"""Reads CoNLL files, which have a word on each line and a blank line between sentences, as `tokens` and `tags`."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.errors import DataError
from regraft.data.cells import ensure_list, normal_name
from regraft.data.records import Record, check_size, format_of, read_lines
from regraft.data.settings import FileSettings
from regraft.data.tags import OUTSIDE, parse_marked

SAMPLE_SIZE = 1000  # The columns are told apart by this many sentences, and a TSV file by as many lines.
CONLLU_WIDTH, CONLLU_UPOS = 10, 3
NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's numbers for contractions and for words that are left out.
TEXT_COMMENT = "# text = "

Line = tuple[int, str]  # With its number.


class Layout(NamedTuple):
    has_tabs: bool
    names: list[str]  # Of the columns. The words' numbers have the empty name.
    tags: set[str]  # Those of the sample.

    def is_comment(self, line: str) -> bool:
        """Whether a line before a sentence's first word is a comment. A word may begin with `#` too."""
        fields = _split(line, self.has_tabs)
        if not line.startswith("#") or len(fields) != len(self.names) or not self.names[0]:
            return line.startswith("#")
        tag = dict(zip(self.names, fields, strict=True)).get("tags")
        return not (self.has_tabs or tag is None or tag in self.tags or parse_marked(tag))


def is_conll_tsv(path: Path, settings: FileSettings) -> bool:
    """Whether it is a TSV file with blank lines between its rows, and no header that names a column of texts."""
    lines = [
        line.strip() for line in islice(read_lines(path, settings), SAMPLE_SIZE if format_of(path) == "tsv" else 0)
    ]
    named = chain(("text", "tokens", "words"), *map(ensure_list, getattr(settings, "columns", {}).values()))
    header = {normal_name(name.strip('"')) for line in lines[:1] for name in line.split("\t")}
    return "" in lines and header.isdisjoint(map(normal_name, named))


def read_conll(path: Path, settings: FileSettings) -> Iterator[Record]:
    """A record for each sentence. The columns that are neither the words nor the tags are `column_2` and so on."""
    sentences = _sentences(path, settings)
    sample = list(islice(sentences, SAMPLE_SIZE))
    layout = _find_layout(path, sample)
    for lines in chain(sample, sentences):
        first = next((index for index, (_, line) in enumerate(lines) if not layout.is_comment(line)), None)
        if first is not None:
            yield check_size(_record(path, layout, lines[first:], [line for _, line in lines[:first]]))


def _sentences(path: Path, settings: FileSettings) -> Iterator[list[Line]]:
    lines = enumerate((line.strip(" \t\r\n") for line in read_lines(path, settings)), 1)
    groups = groupby(lines, lambda line: bool(line[1]) and not line[1].startswith("-DOCSTART-"))
    return (list(group) for has_words, group in groups if has_words)


def _split(line: str, has_tabs: bool) -> list[str]:
    return re.split(r" *\t+ *" if has_tabs else r" +", line)


def _record(path: Path, layout: Layout, lines: list[Line], comments: list[str]) -> Record:
    rows = []
    for number, line in lines:
        if len(fields := _split(line, layout.has_tabs)) != len(layout.names):
            problem = f"read as CoNLL, it has {len(fields)} columns where other lines have {len(layout.names)}"
            return Record(f"{path}, line {number}", {}, problem)
        if layout.names[0] or not NOT_A_WORD.fullmatch(fields[0]):
            rows.append(fields)
    cells: dict[str, Any] = {name: [row[i] for row in rows] for i, name in enumerate(layout.names) if name}
    if text := next((line for line in comments if line.startswith(TEXT_COMMENT)), None):
        cells["text"] = text.removeprefix(TEXT_COMMENT)
    return Record(f"{path}, line {lines[0][0]}", cells)


def _find_layout(path: Path, sample: list[list[Line]]) -> Layout:
    sentences = [kept for lines in sample if (kept := [line for _, line in lines if not line.startswith("#")])]
    has_tabs = any("\t" in line for line in chain(*sentences))
    tables = [[_split(line, has_tabs) for line in lines] for lines in sentences]
    widths = [len(row) for row in chain(*tables)] or [1]
    width = max(set(widths), key=widths.count)
    columns = list(zip(*(row for row in chain(*tables) if len(row) == width), strict=True)) or [()]
    is_numbered = width > 1 and all(_counts_up([row[0] for row in table]) for table in tables)
    marked = [index for index, column in enumerate(columns) if _are_entity_tags(column)]
    if width > 1 and not (has_tabs or marked or any(len(table) > 1 for table in tables)):
        raise DataError(f"{path} is not CoNLL, which has a word on each line. Give texts as a `text` column.")
    if width - is_numbered == 1:
        tags = None
    elif marked:  # CoNLL-2003 has chunks before its entities. GermEval, which numbers words, has nested ones after.
        tags = marked[0 if is_numbered else -1]
    else:
        tags = CONLLU_UPOS if is_numbered and width == CONLLU_WIDTH else width - 1
    words = next(index for index in range(is_numbered, width) if index != tags)
    names = {words: "tokens", tags: "tags"} | ({0: ""} if is_numbered else {})
    known_tags = set() if tags is None else set(columns[tags])
    return Layout(has_tabs, [names.get(index, f"column_{index + 1}") for index in range(width)], known_tags)


def _counts_up(fields: Sequence[str]) -> bool:
    numbers = [field for field in fields if not NOT_A_WORD.fullmatch(field)]
    return any(numbers == [str(start + index) for index in range(len(numbers))] for start in (0, 1))


def _are_entity_tags(column: Sequence[str]) -> bool:
    """Whether all have marks. Or for IO without marks, whether most are O."""
    names = set(column)
    return (all(map(parse_marked, names)) and names != {OUTSIDE}) or len(column) / 2 < column.count(OUTSIDE) < len(
        column
    )
