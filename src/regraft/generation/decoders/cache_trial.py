"""A short trial of what a model's cache can do. It holds each use against the same sequences alone, with no cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from regraft.core.progress import log
from regraft.engine.engine import Engine
from regraft.engine.probe import rounding_step
from regraft.generation.decoders.cached_model import CachedModel
from regraft.generation.decoders.cohorts import gather

# The lengths of the trial's prompts. A leak from padding shows most in a short one.
ONE, EQUAL, UNEQUAL = (6,), (6, 6, 6), (11, 9, 2)


class CacheSupport(NamedTuple):
    model: CachedModel | None = None  # None if it has no usable cache.
    batches: bool = False  # Whether rows of equal length can share a pass.
    merges: bool = False  # Whether rows of unequal length can share a step.
    pads: bool = False  # Whether they can share a prefill too.
    resumes: bool = False  # Whether a cache can go on by several tokens at once.
    state_bytes: int = 0  # What a row takes, however short.


@torch.no_grad()
def try_cache(engine: Engine) -> CacheSupport:
    trunk = engine.trunk
    model = CachedModel(trunk, unpads=engine.verdict.path == "unpadded")
    epsilon = rounding_step(trunk)
    with _ignoring_failure():
        model.find_state()
    trial = _Trial(model)
    # How far rounding moves a state depends on the model, so the plainest use of the cache sets the later bounds.
    rounding = trial.error(ONE)
    if not rounding <= max(1e-3, 16 * epsilon):
        log.info("This model has no usable cache, so sampling recomputes a sequence for each of its tokens.")
        return CacheSupport()
    tolerance = max(1e-4, 4 * epsilon, 4 * rounding)
    merges = trial.error(UNEQUAL, first_call=1) <= tolerance
    pads = merges and trial.error(UNEQUAL) <= tolerance
    batches = pads or trial.error(EQUAL, first_call=2) <= tolerance
    lengths = (UNEQUAL if merges else EQUAL) if batches else ONE
    resumes = trial.error(lengths, first_call=1, new_tokens=2) <= tolerance
    _, shortest = model.prefill([trial.sequences[0].with_ids(trial.sequences[0].ids[:1])])
    return CacheSupport(model, batches, batches and merges, pads, resumes, shortest.nbytes)


class _Trial:
    def __init__(self, model: CachedModel) -> None:
        self.model, trunk = model, model.trunk
        longest_first = sorted(trunk.trial_sequences(), key=len, reverse=True)
        self.sequences = [s.with_ids((s.ids * 3)[: max(UNEQUAL) + 3]) for s in longest_first]
        self.alone = [trunk.run(trunk.padded([sequence]))[:, 0] for sequence in self.sequences]

    def error(self, lengths: Sequence[int], first_call: int | None = None, new_tokens: int = 1) -> float:
        """The largest relative error of a state. With `first_call`, the prompts after so many are prefilled apart."""
        with _ignoring_failure():
            return self._compare(lengths, first_call or len(lengths), new_tokens)
        return np.inf

    def _compare(self, lengths: Sequence[int], first_call: int, new_tokens: int) -> float:
        """Prefill, merge the rows and fork one, add `new_tokens`, drop the longest row, and add one more token."""
        prompts = [s.with_ids(s.ids[:length]) for s, length in zip(self.sequences, lengths, strict=False)]
        calls = [prompts[:first_call], *([prompt] for prompt in prompts[first_call:])]
        states, cohorts = zip(*map(self.model.prefill, calls), strict=True)
        found, rows = list(states), [row for cohort in cohorts for row in cohort.rows]
        members, ends = np.arange(len(rows)), np.array(lengths)
        expected = [self.alone[i][end - 1] for i, end in zip(members, ends, strict=True)]
        orders = ([2, 0, 1, 2], [3, 2]) if len(rows) > 1 else ([0], [0])
        for kept, count in zip(orders, (new_tokens, 1), strict=True):
            cohort = gather([rows[i] for i in kept], self.model.trunk.device, consume=True)
            rows, members, ends = cohort.rows, members[kept], ends[kept] + count
            ids = [self.sequences[i].ids[end - count : end] for i, end in zip(members, ends, strict=True)]
            found.append(self.model.extend(cohort, ids))
            expected += [self.alone[i][end - 1] for i, end in zip(members, ends, strict=True)]
        reference = torch.stack(expected)
        return float(((torch.cat(found) - reference).norm(dim=1) / reference.norm(dim=1)).max())


@contextmanager
def _ignoring_failure() -> Iterator[None]:
    """Any architecture may arrive here, and may fail in any way. A lack of memory says nothing about it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        log.debug("A trial of the model's cache failed.", exc_info=True)
