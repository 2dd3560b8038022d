"""A run's splits of its rows. They are stored with the run, so it always goes on with the rows that it held out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass
class Splits:
    """Each split has a name, and gives every row a number: its side, or its fold."""

    stored: dict[str, NDArray[np.int32]] = field(default_factory=dict)
    manifest: Mapping[str, Any] = field(default_factory=dict)  # Of the run's latest model, which has a table's columns.

    def get(self, name: str, rows: Any, make: Callable[[], ArrayLike]) -> NDArray[np.int32]:
        """A stored split of another length is of other data, which the run refuses later, by its fingerprint."""
        if name not in self.stored or len(self.stored[name]) != len(rows):
            self.stored[name] = np.asarray(make(), dtype=np.int32)
        return self.stored[name]
