"""The shapes that policies read: prompts, alone or with the completions to learn."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt

from regraft.core.errors import DataError, SettingsError
from regraft.core.tokens import Chat, Dialogue
from regraft.data import cells
from regraft.data.cells import BadRow, ExcludedRow
from regraft.data.chats import is_trained
from regraft.data.dialogues import (
    CHAT_NAMES,
    COMPLETION_NAMES,
    CONTEXT_NAMES,
    PROMPT_LIKE,
    PROMPT_NAMES,
    as_chat,
    read_dialogue,
    read_instruction,
    read_prompt,
    with_context,
    with_declared_numbers,
)
from regraft.data.formats.documents import WholeDocuments
from regraft.data.settings import ChatReadingSettings, DataSettings, FileSettings, ReadingSettings
from regraft.data.shapes.preferences import ASK_BY, preference_shape
from regraft.data.shapes.reader import Reader, Shape

FIELD = re.compile(r"\{\{|\}\}|\{([^{}\"\n]+)\}")
ANSWER = "{target}"  # The role of the target column, under a name that no field of a template can have.
BETWEEN_SHOTS = "\n\n"
GRADES = ("score", "rating", "reward", "is_correct", "correct", "correctness", "passed")  # How good an answer is.
VERDICTS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
OF_THE_JOB = {
    PROMPT_LIKE: ASK_BY,
    "completion|response|output": "Make it the last reply, or name it with data.columns.completion={}.",
    "reasoning|reasoning_content|thinking": "Put it into the reply, as its `reasoning_content` or in <think> tags.",
    "weight|loss_weight": "Rows have no weights. Leave rows out with a `label` of false, or weigh whole sets.",
}


class PromptReadingSettings(ChatReadingSettings, WholeDocuments):
    template: str | None = Field(
        None,
        description="Makes a prompt of each row, as in `Review: {Text} Stars:`. "
        "In `eval` and `predict`, by default the one trained with.",
    )
    target: str | None = Field(None, description="With a template: the column that holds the answer.")
    examples: Any = Field(None, description="With a template: a table of solved rows to put before each prompt.")
    shots: PositiveInt | None = Field(None, description="How many of `data.examples`, from its top. Default: 3.")


class PromptDataSettings(DataSettings, PromptReadingSettings):
    pass


class PromptRow(NamedTuple):
    prompt: Dialogue
    completion: Dialogue | None  # A chat if the prompt is one. None where the data has only prompts.
    columns: dict[str, Any]  # The whole row, for reward functions.


def prompt_row(prompt: Dialogue, completion: Dialogue | None, row: Mapping[str, Any]) -> PromptRow:
    if completion is not None and not (isinstance(prompt, str) and isinstance(completion, str)):
        prompt = as_chat(prompt, "user")
        completion = with_declared_numbers(as_chat(completion, "assistant"), prompt)
    return PromptRow(with_declared_numbers(prompt, prompt), completion, row["*"])


def sampling_prompt(example: PromptRow) -> Dialogue:
    """What to sample from: the prompt, and for a whole chat all that comes before its last reply."""
    if isinstance(example.prompt, list) and isinstance(example.completion, list):
        return example.prompt + example.completion[:-1]
    return example.prompt


def policy_shapes(
    settings: PromptReadingSettings,
    answers: bool | None,
    bare: bool = False,
    taken: Collection[str] | None = None,
    graded: bool = False,
) -> list[Shape]:
    """The shapes with completions (True), those read for their prompts alone (False), or both (None).

    With `bare`, a row may have no prompt, since an environment will give one. `taken` is given where samples are
    scored, and names the columns that the users' code reads. With `graded`, an answer is taken only if it is good.
    """
    if settings.template:
        return _template_shapes(settings, answers)
    if stray := next((key for key in ("target", "examples", "shots") if getattr(settings, key) is not None), None):
        raise SettingsError(f"data.{stray} has no effect without data.template.")
    chat, pair = settings.chat, preference_shape(settings.chat)

    def split(turns: Chat, row: Mapping[str, Any]) -> PromptRow:
        """Every reply is trained."""
        replies = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
        if not answers and turns[-1]["role"] != "assistant":
            return prompt_row(turns, None, row)
        if not replies or not replies[-1]:
            raise BadRow("the chat has no assistant's reply to an earlier message")
        return prompt_row(turns[: replies[0]], turns[replies[0] : replies[-1] + 1], row)

    def messages(row: Mapping[str, Any]) -> PromptRow:
        return split(as_chat(with_context(read_prompt(row["messages"], True, "messages"), row), "user"), row)

    def prompted(row: Mapping[str, Any]) -> PromptRow:
        completion = read_dialogue(row["completion"], "completion") if "completion" in row else None
        return prompt_row(with_context(read_prompt(row["prompt"], chat), row), completion, row)

    def plain(row: Mapping[str, Any]) -> PromptRow:
        return prompt_row("", cells.text(row["text"], "text"), row)

    def instructed(row: Mapping[str, Any]) -> PromptRow:
        asked = as_chat(with_context(read_instruction(row), row), "user")
        # As in LLaMA-Factory, the replies in a history are trained too.
        return (
            split(asked + as_chat(read_dialogue(row["output"], "output"), "assistant"), row)
            if "output" in row
            else prompt_row(asked, None, row)
        )

    def preferred(row: Mapping[str, Any]) -> PromptRow:
        preference = pair.parse({**row, "margin": None})
        return prompt_row(preference.prompt, preference.chosen, row)

    unread = [name for name in PROMPT_LIKE.split("|") if name not in map(cells.normal_name, taken or ())]
    of_the_prompt = {"|".join(unread): ASK_BY} if unread else {}
    grades = {name: (name,) for name in GRADES} if graded else {}

    def shape(name: str, parse: Any, required: Any, optional: Any = CONTEXT_NAMES, **more: Any) -> Shape:
        if answers is False:  # A reward function is given the whole row.
            rest = "Passed through" if taken is None else "For the rewards alone"
            return Shape(
                name, PromptRow, parse, required, optional, unused_title=rest, unused_column_hints=of_the_prompt, **more
            )
        wanted = partial(_wanted, parse, "label" in settings.columns, {})
        optional = {**optional, "label": ("label", "kto_tag"), **({} if name == "preferences" else grades)}
        unused_column_hints = OF_THE_JOB if taken is None else of_the_prompt
        return Shape(name, PromptRow, wanted, required, optional, unused_column_hints=unused_column_hints, **more)

    instruction, context = {"instruction": ("instruction",)}, {"input": ("input", "context"), **CONTEXT_NAMES}
    sides = {role: names for role, names in pair.optional.items() if role != "margin"}
    by_template = "To learn it from the text, set data.template='{{text}}' and data.target={}."
    unused_column_hints = {
        PROMPT_LIKE: ASK_BY,
        "label|answer|output|completion|response|target|summary|translation": by_template,
    }
    texts = Shape(
        "texts", PromptRow, plain, {"text": ("text",)}, unused_column_hints=unused_column_hints, last_resort=True
    )
    answered = [
        shape("completed prompts", prompted, {"prompt": PROMPT_NAMES, "completion": COMPLETION_NAMES}),
        shape("instructions", instructed, instruction | {"output": ("output", "response")}, context),
        shape("preferences", preferred, pair.required, sides, yields=pair.yields, last_resort=True),
        replace(texts, takes_documents=True),
    ]
    unanswered = [
        shape("prompts", prompted, {"prompt": PROMPT_NAMES}, last_resort=True),
        shape("bare instructions", instructed, instruction, context, last_resort=True),
    ]
    chats = shape("chats", messages, {"messages": CHAT_NAMES})
    shapes = [chats, *(unanswered if not answers else ()), *(answered if answers is not False else ())]
    rows = Shape(
        "rows",
        PromptRow,
        lambda row: prompt_row("", None, row),
        {},
        unused_title="For the environment",
        last_resort=True,
    )
    return shapes + [rows] * bare


def _wanted(
    parse: Callable[[Mapping[str, Any]], PromptRow], is_flag: bool, first_grades: dict[str, Any], row: Mapping[str, Any]
) -> PromptRow:
    """Passes by what the data marks as not to be learned. A label of 0 may as well be a class, so that needs saying."""
    example, label = parse(row), "true" if cells.is_blank(row["label"]) else cells.label_of(row["label"])
    if example.completion is None:
        return example
    if label not in ("true", "false", *["0", "1"] * is_flag):
        raise DataError(
            f"The column `label` holds {row['label']!r:.40}, and only true and false say whether a row is trained. "
            "If 0 and 1 mean that here, set data.columns.label=label. To leave the column out, set data.unused=label."
        )
    if label in ("false", "0"):
        raise ExcludedRow("whose label is false")
    for name in GRADES if cells.is_blank(row["label"]) else ():
        if not cells.is_blank(row.get(name)):
            _check_grade(name, row[name], first_grades)
    if isinstance(example.completion, list) and not any(map(is_trained, example.completion)):
        raise ExcludedRow("that have no reply to train on")
    return example


def _check_grade(name: str, cell: Any, first_grades: dict[str, Any]) -> None:
    """An answer with 0 or false is left out. Among other grades, only the user knows which are good enough."""
    try:
        grade = VERDICTS[text] if (text := cells.label_of(cell)) in VERDICTS else cells.number(cell, name)
    except BadRow:
        grade = None
    if grade == 0:
        raise ExcludedRow(f"whose {name} is 0 or false")
    first, first_cell = first_grades.setdefault(name, (grade, cell))
    if grade is None or grade < 0 or grade != first:
        held = f"{cell!r:.40}" if grade == first else f"{first_cell!r:.40} and {cell!r:.40}"
        raise DataError(
            f"The column `{name}` holds {held}, and every answer would be taken as a good one. Keep the rows that are, "
            f"or mark them in a column `label` of true and false. To take them all, set data.unused={name}."
        )


def _template_shapes(settings: PromptReadingSettings, answers: bool | None) -> list[Shape]:
    template = str(settings.template)
    columns = {match[1]: (match[1],) for match in FIELD.finditer(template) if match[1]}
    if not columns or settings.target in columns:
        raise SettingsError("data.template must name columns in braces, as in {Text}, and not the target among them.")
    if settings.target is None and (answers or settings.examples is not None):
        raise SettingsError("data.template needs data.target, the column that holds the answer.")
    if settings.shots and settings.examples is None:
        raise SettingsError("data.shots has no effect without data.examples.")
    gap = "" if settings.chat or template[-1].isspace() else " "
    shots: list[PromptRow] = []

    def parse(row: Mapping[str, Any]) -> PromptRow:
        text = FIELD.sub(lambda match: _shown(row[match[1]]) if match[1] else match[0][0], template)
        answer = gap + cells.text(_shown(row[ANSWER]), str(settings.target)) if ANSWER in row else None
        if not settings.chat:
            return prompt_row("".join(f"{s.prompt}{s.completion}{BETWEEN_SHOTS}" for s in shots) + text, answer, row)
        earlier: Chat = [turn for s in shots for part in s[:2] for turn in as_chat(part or "", "user")]
        return prompt_row(earlier + as_chat(text, "user"), answer, row)

    bare = Shape("the template's columns", PromptRow, parse, columns, last_resort=True)
    solved = replace(bare, required=columns | {ANSWER: (str(settings.target),)}, last_resort=False)
    if settings.examples is not None:
        rows = Reader([solved], ReadingSettings(**settings.model_dump(include={*FileSettings.model_fields}))).rows(
            settings.examples, "train"
        )
        shots += [row.example for row in list(islice(rows, settings.shots or 3))]
    return [*[solved] * (answers is not False and settings.target is not None), *[bare] * (not answers)]


def _shown(value: Any) -> str:
    return "" if cells.is_blank(value) else str(value)
