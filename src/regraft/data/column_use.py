"""What was made of a table's columns: each is used in a role, or is named as unused."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regraft.core.errors import DataError
from regraft.data.cells import is_blank, normal_name, parse_collection
from regraft.data.chats import KNOWN_KEYS, looks_like_chat

ROWS_LOOKED_AT = 200
ALL_OTHERS = "*"  # In `data.unused`: every column that has no role.
MEDIA_COLUMN = r"(.*_)?(image|img|picture|photo|video|audio)s?(_?(path|url|file|bytes|\d+)s?)?"
NO_MEDIA = "This task reads only text."


@dataclass
class ColumnUsage:
    shape: str = ""
    used: dict[str, str] = field(default_factory=dict)  # Each column's role.
    unused: dict[str, None] = field(default_factory=dict)
    message_keys: dict[str, None] = field(default_factory=dict)  # Those that we do not know.
    unused_title: str = "Not used"  # What becomes of the other columns.

    def record(self, columns: Sequence[str], roles: Mapping[str, Sequence[str]]) -> None:
        self.used |= {name: role for role, names in roles.items() for name in names}
        self.unused = {name: None for name in (*self.unused, *columns) if name not in self.used}

    def note_message_keys(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows[:: len(rows) // ROWS_LOOKED_AT + 1]:
            for chat in filter(looks_like_chat, self._used_cells(row)):
                keys = (k for m in chat if isinstance(m, dict) for k, value in m.items() if value is not None)
                self.message_keys |= dict.fromkeys(key for key in keys if key not in KNOWN_KEYS)

    def refuse_overlooked(self, row: Mapping[str, Any], suspects: Mapping[str, str]) -> None:
        """`suspects` are unused columns, each with a hint. One that is blank or only repeats the used ones passes."""
        for name, hint in suspects.items():
            cell = parse_collection(row[name])
            if hint == NO_MEDIA:
                is_overlooked = not (is_blank(cell) or _is_number(cell) or (isinstance(cell, list | dict) and not cell))
            else:
                is_overlooked = not _repeats(cell, "\n".join(_texts(self._used_cells(row))))
            if is_overlooked:
                raise DataError(
                    f"The rows are read as {self.shape}, which leaves the column {name!r} unused, though it seems to "
                    f"belong to the job. {hint.format(name)} Or, if it is meant to be left out, set data.unused={name}."
                )

    def _used_cells(self, row: Mapping[str, Any]) -> list[Any]:
        return [parse_collection(cell) for name, cell in row.items() if name in self.used]

    def __str__(self) -> str:
        used = (name if role in (name, normal_name(name)) else f"{name} as {role}" for name, role in self.used.items())
        parts = {
            "Used": used,
            self.unused_title: self.unused,
            "Keys of messages that only a template may read": self.message_keys,
        }
        lists = {title: ", ".join(names) for title, names in parts.items()}
        return " ".join(f"{title}: {names:.500}." for title, names in lists.items() if names)


def _is_number(cell: Any) -> bool:
    is_spelled = isinstance(cell, str) and re.fullmatch(r"[-\d.]+|true|false", cell.lower())
    return isinstance(cell, bool | int | float) or bool(is_spelled)


def _repeats(cell: Any, used: str) -> bool:
    if _is_number(cell):
        return is_blank(cell) or str(cell).lower() in ("1", "1.0", "true")  # Every row is taken as a good one anyway.
    return all(text.strip() in used for text in _texts(cell))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts(item)
