"""Handles valid rows that the model cannot take, because its chat template refuses them or they are too long."""

from collections import Counter

from regraft.core.errors import DataError
from regraft.core.media import NoMediaError
from regraft.core.progress import log
from regraft.inputs.targets import UnwritableError


class Refusals:
    """Raises on the first such row, or with `data.bad_rows=skip` counts them.

    Characters that cannot be written are gathered from all rows first, so that one message names them all.
    """

    def __init__(self, bad_rows: str) -> None:
        self._stops, self.count, self._first_message = bad_rows == "stop", 0, ""
        self._unwritable: list[tuple[int, UnwritableError]] = []

    def add(self, index: int, error: DataError) -> None:
        message = f"Row {index + 1}: {error}"
        if isinstance(error, NoMediaError):
            raise NoMediaError(message) from None
        if self._stops and isinstance(error, UnwritableError):
            self._unwritable.append((index, error.with_traceback(None)))
        elif self._stops:
            raise DataError(f"{message} To leave such rows out, set data.bad_rows=skip.") from None
        self.count, self._first_message = self.count + 1, self._first_message or message

    def report(self, rows: int) -> None:
        if self._unwritable:
            counts = Counter(character for _, error in self._unwritable for character in error.characters)
            index, first = self._unwritable[0]
            error = UnwritableError([character for character, _ in counts.most_common()], first.unknown_token)
            share = f"{self.count:,} of {rows:,} rows"
            raise DataError(f"Row {index + 1}: {error} They are in {share}, which data.bad_rows=skip would leave out.")
        if self.count and self.count == rows:
            raise DataError(f"No row is left. {self._first_message}")
        if self.count:
            log.warning("Skipped %d rows that the model cannot take. %s", self.count, self._first_message)
