"""What DPO and KTO share. For `metrics` and `rewards`, each row's prompt, references and columns are kept beside it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

from regraft.core.tokens import common_prefix
from regraft.data.shapes.preferences import Preference, preference_shape
from regraft.data.shapes.prompts import PromptRow, prompt_row
from regraft.data.shapes.reader import Examples, Shape, read_examples
from regraft.data.shapes.references import REFERENCES, references_in, reply_text
from regraft.data.store import Store
from regraft.inputs.targets import REPLY_HEADER
from regraft.tasks.dialogue.sample_evaluation import SampleEvaluationTask
from regraft.tasks.preference.kto_rows import kto_rows
from regraft.training.task import NO_DROPOUT


@dataclass(frozen=True)
class WithPrompts(Examples):
    """Its rows are just those that training would have without `prompts`, and so are its splits."""

    prompts: Store[PromptRow]

    @property
    def fingerprint(self) -> str:
        return self.rows.fingerprint + self.prompts.fingerprint

    def take(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        return replace(self, rows=self.rows.take(indices), prompts=self.prompts.take(indices))


class PreferenceTask(SampleEvaluationTask):
    learning_rates = (1e-6, 2e-5)
    defaults = NO_DROPOUT

    @classmethod
    def shapes(cls, chat: bool) -> list[Shape]:
        return [preference_shape(chat)]

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        return read_examples(source, cls.shapes(settings.chat), settings, split)

    @classmethod
    def reader(cls, recipe: Any) -> Callable[[Any, Any, str], Any]:
        return cls.read_with_prompts if recipe.metrics or recipe.rewards else cls.read

    @classmethod
    def prompts_of(cls, data: Examples) -> Examples:
        if not isinstance(data, WithPrompts):
            return data
        return Examples(data.shape, data.prompts, data.skipped, data.column_usage)

    @classmethod
    def read_with_prompts(cls, source: Any, settings: Any, split: str) -> Examples:
        originals = {_paired(shape): shape for shape in cls.shapes(settings.chat)}
        pairs = read_examples(source, list(originals), settings, split)
        shape = originals[pairs.shape]
        rows, prompts = Store((row for row, _ in pairs), shape.example), Store((row for _, row in pairs), PromptRow)
        return WithPrompts(shape, rows, pairs.skipped, pairs.column_usage, prompts)


def _paired(shape: Shape) -> Shape:
    optional = {**shape.optional, "references": ("references",)}
    return replace(shape, example=_pair_type(shape.example), parse=partial(_parse, shape), optional=optional)


@cache
def _pair_type(example_type: Any) -> Callable[..., Any]:
    """One for each type, since the reader refuses to mix examples of several."""
    return lambda example, prompt: (example, prompt)


def _parse(shape: Shape, row: Mapping[str, Any]) -> tuple[Any, PromptRow]:
    """The reference is the chosen answer, or one that is labelled good."""
    example = shape.parse(row)
    prompt, completion, is_good = next(kto_rows([example]))
    if isinstance(example, Preference) and not example.prompt and isinstance(completion, str):
        chosen = str(example.chosen)  # A transcript's prompt ends in the last reply header that both sides have.
        before, header, _ = chosen[: common_prefix(chosen, example.rejected)].rpartition(REPLY_HEADER)
        if header:
            prompt, completion = before + header, chosen.removeprefix(before + header)
    references = [*([reply_text(completion)] if is_good else []), *references_in(row["references"])]
    return example, prompt_row(prompt, completion, {"*": row["*"] | {REFERENCES: references}})
