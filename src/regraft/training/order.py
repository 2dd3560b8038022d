"""Which examples make up each step. It follows from the seed and the step alone, so resuming needs no state."""

import math

import numpy as np


class Order:
    def __init__(self, size: int, batch_size: int, seed: int, shuffle: bool) -> None:
        self.size, self.batch_size, self.seed, self.shuffle = size, batch_size, seed, shuffle
        self.steps_per_epoch = math.ceil(size / batch_size)
        self._epoch, self._order = -1, np.arange(size)

    def batch(self, step: int) -> list[int]:
        """The examples of `step`, counted from 1. An epoch's last batch may be short."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if self.shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.size)
        return list(map(int, self._order[position * self.batch_size : (position + 1) * self.batch_size]))
