"""KTO's data: single answers that are labelled good or bad, read from labelled rows or from preference pairs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from regraft.core.tokens import Dialogue, common_prefix
from regraft.data.cells import BadRow, label_of
from regraft.data.chats import is_trained
from regraft.data.shapes.preferences import Preference, preference_shape
from regraft.data.shapes.prompts import PromptReadingSettings, policy_shapes, sampling_prompt
from regraft.data.shapes.reader import Shape

LABELS = {"true": True, "1": True, "false": False, "0": False}


class KtoRow(NamedTuple):
    prompt: Dialogue
    completion: Dialogue
    label: bool


def kto_shapes(chat: bool) -> list[Shape]:
    pairs, supervised = preference_shape(chat), policy_shapes(PromptReadingSettings(chat=chat), True)
    return [*(_require_label(s) for s in supervised if "label" in s.optional and s.name != pairs.name), pairs]


def kto_rows(data: Iterable[Any]) -> Iterator[KtoRow]:
    """Convert the data to labelled answers. A preference pair gives a good answer and a bad one."""
    for row in data:
        if not isinstance(row, Preference):
            yield row
            continue
        prompt, chosen, rejected, _ = row
        if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
            # The prompt is the words that both texts begin with.
            prompt = re.sub(r"\s+\S*\Z", "", chosen[: common_prefix(chosen, rejected)])
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        yield from (KtoRow(prompt, chosen, True), KtoRow(prompt, rejected, False))


def _require_label(shape: Shape) -> Shape:
    def parse(row: Mapping[str, Any]) -> KtoRow:
        example, label = shape.parse({**row, "label": None}), LABELS.get(label_of(row["label"]))
        if label is None:
            raise BadRow(f"label must be true or false, not {row['label']!r:.40}")
        if isinstance(example.completion, str):
            return KtoRow(example.prompt, example.completion, label)
        if not is_trained(example.completion[-1]):
            raise BadRow("the last message, which the label is of, must be a reply that is to be trained")
        return KtoRow(sampling_prompt(example), example.completion[-1:], label)

    optional = dict(shape.optional)
    required = {**shape.required, "label": optional.pop("label")}
    return replace(
        shape, name=f"labelled {shape.name}", example=KtoRow, parse=parse, required=required, optional=optional
    )
