"""A tagger's labels: which may follow which, and the best valid sequence of them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from regraft.data.tags import OUTSIDE, Tag, continues, parse_tags


class Scheme:
    def __init__(self, names: Sequence[str], begins_with_b: bool) -> None:
        """IOB1 and IOB2 have the same names. `begins_with_b` says that these are IOB2, where no I begins an entity."""
        meanings = parse_tags(set(names))
        self.names, self.tags, self.begins_with_b = list(names), [meanings[name] for name in names], begins_with_b
        self.labels = {tag.label for tag in self.tags} - {""}
        self.is_plain = self.labels == set(names)  # Each word has a tag of its own, as for parts of speech.
        marks = {tag.mark for tag in self.tags}
        is_bioes = marks >= {"B", "E", "S"}

        def may_follow(previous: Tag, tag: Tag) -> bool:
            is_open = is_bioes and previous.mark in "BI"
            needs_beginning = (is_bioes or begins_with_b) and tag.mark in "IE"
            return continues(previous, tag) or not (is_open or needs_beginning)

        states = [*self.tags, Tag(OUTSIDE, "")]  # The last stands for the text's two ends.
        self._transitions = np.array([[0 if may_follow(a, b) else -np.inf for b in states] for a in states])

    def decode(self, logprobs: NDArray[np.float32]) -> list[int]:
        """The likeliest valid sequence for [words, labels], by the Viterbi algorithm."""
        path: list[int] = logprobs.argmax(1).tolist()
        if not self._transitions[[-1, *path], [*path, -1]].any():
            return path
        scores, pointers = self._transitions[-1, :-1] + logprobs[0], []
        for row in logprobs[1:]:
            candidates = scores[:, None] + self._transitions[:-1, :-1]
            pointers.append(candidates.argmax(0))
            scores = candidates.max(0) + row
        path = [int((scores + self._transitions[:-1, -1]).argmax())]
        for best_previous in reversed(pointers):
            path.append(int(best_previous[path[-1]]))
        return path[::-1]

    def nearest(self, tag: Tag) -> int | None:
        """The index of the label that is most like a tag of another scheme."""
        alike = (Tag(mark, tag.label) for mark in (tag.mark, "S" if tag.mark == "B" else "E", "I"))
        return next((self.tags.index(other) for other in alike if other in self.tags), None)
