"""A run's splits of its rows. They are stored with the run, so it always goes on with the rows that it held out."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass
class Splits:
    """Each split has a name, and gives every row a number: its side, or its fold."""

    stored: dict[str, NDArray[np.int32]] = field(default_factory=dict)
    release: str | None = None  # The commit that began the run, if that one stored no splits: 21392f7 or 366e225.

    def get(self, name: str, rows: int, make: Callable[[], ArrayLike]) -> NDArray[np.int32]:
        """A stored split of another length is of other data, which the run refuses later, by its fingerprint."""
        if name not in self.stored or len(self.stored[name]) != rows:
            self.stored[name] = np.asarray(make(), dtype=np.int32)
        return self.stored[name]
