"""Streams a JSON array."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import IO

from regraft.core.errors import DataError
from regraft.data.records import MAX_ROW_CHARACTERS, too_large

MARK = re.compile(r"\s*(.?)\s*")  # What stands before an item of an array.


def items(path: Path, file: IO[str]) -> Iterator[object]:
    """Those of an array, with no more of it in memory than one row may take."""
    text, place, lines, decode = "", 0, 0, json.JSONDecoder().raw_decode
    for number in count(1):
        while True:
            mark = MARK.match(text, place)
            assert mark is not None
            try:
                if mark[1] == "]" or (number == 1 and mark[1] == "[" and text.startswith("]", mark.end())):
                    if any(
                        map(str.strip, chain([text[place:].partition("]")[2]], iter(lambda: file.read(1 << 20), "")))
                    ):
                        raise DataError(f"{path} has more after its array. In JSON Lines, each line is one object.")
                    return
                if mark[1] != "[,"[number > 1]:
                    raise json.JSONDecodeError("Expecting ',' delimiter", text, mark.start(1))
                row, end = decode(text, mark.end())
                if end < len(text) and end - place <= MAX_ROW_CHARACTERS:  # At the very end, a number may go on.
                    break
                problem = json.JSONDecodeError("Expecting ',' delimiter", text, end)
            except json.JSONDecodeError as error:
                problem = error
            is_near_end = problem.pos > len(text) - 16 or problem.msg.startswith("Unterminated")
            if problem.pos - place > MAX_ROW_CHARACTERS or (is_near_end and len(text) - place > MAX_ROW_CHARACTERS):
                raise too_large(f"{path}, row {number}")
            if not (is_near_end and (more := file.read(max(1 << 20, len(text) - place)))):
                raise DataError(f"{path}, line {lines + problem.lineno}: not valid JSON ({problem.msg}).")
            text, place, lines = text[place:] + more, 0, lines + text.count("\n", 0, place)
        place = end
        yield row
