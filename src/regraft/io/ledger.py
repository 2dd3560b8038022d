"""What was made of a table's columns: each is used in a role, or is named as unused."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regraft.chats import KNOWN_KEYS, looks_like_chat
from regraft.errors import DataError
from regraft.io.cells import is_blank, normal_name, structured

ROWS_LOOKED_AT = 200


@dataclass
class Ledger:
    shape: str = ""
    used: dict[str, str] = field(default_factory=dict)  # Each column's role.
    unused: dict[str, None] = field(default_factory=dict)
    message_keys: dict[str, None] = field(default_factory=dict)  # Those that we do not know.
    oversights: dict[str, str] = field(default_factory=dict)  # Unused columns that belong to the job, with the mend.
    rest: str = "Not used"  # What becomes of the other columns.

    def note(self, columns: Sequence[str], roles: Mapping[str, Sequence[str]]) -> None:
        self.used |= {name: role for role, names in roles.items() for name in names}
        self.unused = {name: None for name in (*self.unused, *columns) if name not in self.used}

    def inspect(self, rows: Sequence[Mapping[str, Any]], telling: Mapping[str, str], meant: Sequence[str]) -> None:
        """`telling` maps patterns of columns' names to mends. A column that only repeats used ones is no oversight."""
        for row in rows[:: len(rows) // ROWS_LOOKED_AT + 1]:
            cells = [structured(row[name]) for name in row if name in self.used]
            for chat in filter(looks_like_chat, cells):
                keys = (k for m in chat if isinstance(m, dict) for k, value in m.items() if value is not None)
                self.message_keys |= dict.fromkeys(key for key in keys if key not in KNOWN_KEYS)
            for name in (name for name in row if name in self.unused and name not in meant):
                mend = next((own for pattern, own in telling.items() if re.fullmatch(pattern, normal_name(name))), None)
                if mend and not _repeats(structured(row[name]), "\n".join(_texts(cells))):
                    self.oversights[name] = mend.format(name)

    def refuse_oversights(self) -> None:
        for name, mend in self.oversights.items():
            raise DataError(
                f"The rows are read as {self.shape}, which leaves the column {name!r} unused, though it seems to "
                f"belong to the job. {mend} Or, if it is meant to be left out, set data.unused={name}."
            )

    def __str__(self) -> str:
        used = (name if role in (name, normal_name(name)) else f"{name} as {role}" for name, role in self.used.items())
        parts = {
            "Used": used,
            self.rest: self.unused,
            "Keys of messages that only a template may read": self.message_keys,
        }
        lists = {title: ", ".join(names) for title, names in parts.items()}
        return " ".join(f"{title}: {names:.500}." for title, names in lists.items() if names)


def _repeats(cell: Any, used: str) -> bool:
    if isinstance(cell, bool | int | float) or re.fullmatch(r"[-\d.]+|true|false", str(cell).lower()):
        return is_blank(cell) or str(cell).lower() in ("1", "1.0", "true")  # Every row is taken as a good one anyway.
    return all(text.strip() in used for text in _texts(cell))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts(item)
