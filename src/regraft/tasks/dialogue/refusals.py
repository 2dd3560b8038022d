"""Handles valid rows that the model cannot take, because its chat template refuses them or they are too long."""

from regraft.core.errors import DataError
from regraft.core.progress import log


class Refusals:
    """Raises on the first such row, or with `data.bad_rows=skip` counts them."""

    def __init__(self, bad_rows: str) -> None:
        self._stops, self.count, self._first_message = bad_rows == "stop", 0, ""

    def add(self, index: int, error: DataError) -> None:
        message = f"Row {index + 1}: {error}"
        if self._stops:
            raise DataError(f"{message} To leave such rows out, set data.bad_rows=skip.") from None
        self.count, self._first_message = self.count + 1, self._first_message or message

    def report(self, rows: int) -> None:
        if self.count and self.count == rows:
            raise DataError(f"No row is left. {self._first_message}")
        if self.count:
            log.warning("Skipped %d rows that the model cannot take. %s", self.count, self._first_message)
