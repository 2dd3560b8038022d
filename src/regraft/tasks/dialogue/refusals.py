"""Rows that were read well, but that the model cannot take: its template refuses them, or they do not fit."""

from regraft.core.errors import DataError
from regraft.core.progress import log


class Refusals:
    """Stops at the first, or counts them, as `data.bad_rows` says."""

    def __init__(self, bad_rows: str) -> None:
        self._stops, self.count, self._first = bad_rows == "stop", 0, ""

    def add(self, place: int, error: DataError) -> None:
        message = f"Row {place + 1}: {error}"
        if self._stops:
            raise DataError(f"{message} To leave such rows out, set data.bad_rows=skip.") from None
        self.count, self._first = self.count + 1, self._first or message

    def report(self, rows: int) -> None:
        if self.count and self.count == rows:
            raise DataError(f"No row is left. {self._first}")
        if self.count:
            log.warning("Skipped %d rows that the model cannot take. %s", self.count, self._first)
