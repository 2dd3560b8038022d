"""A run's data splits. They are stored with the run, so that it holds out the same rows when it is resumed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass
class Splits:
    """Each split has a name, and gives every row a number: 0 or 1 for train or held-out, or its fold."""

    stored: dict[str, NDArray[np.int32]] = field(default_factory=dict)
    manifest: Mapping[str, Any] = field(default_factory=dict)  # The latest model's, with a table's columns.

    def get(self, name: str, rows: Any, make: Callable[[], ArrayLike]) -> NDArray[np.int32]:
        """The stored split, or else a new one. If the data's length changed, its fingerprint stops the run later."""
        if name not in self.stored or len(self.stored[name]) != len(rows):
            self.stored[name] = np.asarray(make(), dtype=np.int32)
        return self.stored[name]
