"""What the tasks that train a policy have in common."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from regraft.backbone.opening import locate, open_frozen
from regraft.backbone.sharing import share_equal_weights
from regraft.backbone.source import Source
from regraft.backbone.text.chat import THOUGHT_TAG, outline_of
from regraft.chats import inputs_of
from regraft.errors import DataError, SettingsError
from regraft.io.shapes import Examples, read_examples
from regraft.policy.agent import Agent
from regraft.policy.model import Policy, PolicySettings
from regraft.policy.remote import RemoteSampler, ServerSettings
from regraft.policy.shapes import Exchange, policy_shapes
from regraft.progress import log
from regraft.tasks import Companion, Lazy, Recipe, RunData, Task


class PolicyRecipe(Recipe):
    model: PolicySettings


class PolicyTask(Task):
    model_type = Policy
    model: Policy

    def __init__(self, model: Policy, recipe: Any) -> None:
        super().__init__(model, recipe)
        self._references: dict[str, Policy] = {}
        templated = getattr(recipe.data, "template", None)
        model.prompting = recipe.data.model_dump(include={"template", "target", "chat"}) if templated else {}

    @classmethod
    def main_metric(cls, data: Any) -> str:
        return "loss"

    @classmethod
    def inspect_model(cls, model: Any, data: RunData) -> None:
        rows = [own.data[i] for own in data.train.values() for i in range(0, len(own.data), len(own.data) // 200 + 1)]
        chats = [part for row in rows for part in row[:3] if isinstance(part, list)]
        if chats and model.settings.train_chat_tokens and model.backbone.adapted is None:
            model.find_untrained_tokens(calls=any("tool_calls" in message for chat in chats for message in chat))

    @classmethod
    def companions(cls, recipe: Any) -> dict[str, Companion]:
        compares = getattr(recipe.loss, "has_reference", hasattr(recipe.loss, "reference"))
        return {"reference": Companion(recipe.loss.reference, writes=True)} if compares else super().companions(recipe)

    @cached_property
    def reference(self) -> Policy:
        """The policy as it starts. It must be asked for before the first step."""
        return self.model.reference()

    def reference_of(self, name: str | None, key: str = "loss.reference") -> Policy:
        """The model that the setting `key` names, or else the policy as it starts."""
        if name is None:
            return self.reference
        if name not in self._references:
            source = self.sources[key + f" {len(self._references) + 1}" * bool(self._references)] = locate(name)
            self._references[name] = open_beside(self.model, source, key)
        return self._references[name]

    def usable_rows(self, data: Iterable[Any], encode: Callable[[Any], object]) -> Sequence[int]:
        """The places of the rows that the chat template takes.

        Rows are tokenized when their step comes. Before step 1 only one of each outline is, and each row whose tools
        and calls, which cannot be cut, might not fit, since a template treats chats of one outline alike.
        """
        verdicts: dict[Any, DataError | None] = {}
        usable, longest, refused = array("q"), 0, []
        for place, row in enumerate(data):
            if not isinstance(row.prompt, str):
                chat = row.prompt + (row.completion or [])
                tags = (tuple(THOUGHT_TAG.findall(own["content"])) for own in chat if own["role"] == "assistant")
                size = len(str([inputs_of(chat), *(own["tool_calls"] for own in chat if "tool_calls" in own)]))
                may_not_fit = size > min(longest, self.model.max_length)
                key = (len(row.prompt), outline_of(chat), *tags, size * may_not_fit)
                if key not in verdicts:
                    try:
                        encode(row)
                        verdicts[key], longest = None, max(size, longest)
                    except DataError as error:
                        verdicts[key] = error
                if verdicts[key] is not None:
                    refused.append(f"Row {place + 1}: {verdicts[key]}")
                    if self.recipe.data.bad_rows == "stop":
                        raise DataError(refused[0])
                    continue
            usable.append(place)
        if not usable:
            raise DataError(f"No row is left. {refused[0]}")
        if refused:
            log.warning("Skipped %d rows that the chat template cannot write. %s", len(refused), refused[0])
        self.dropped += len(refused)
        return usable


class AgentTask(PolicyTask):
    """A task that trains on the policy's own trajectories."""

    def __init__(self, model: Policy, recipe: Any) -> None:
        super().__init__(model, recipe)
        if recipe.rollout.max_new_tokens >= model.max_length:
            log.warning("model.max_length=%d ends completions before rollout.max_new_tokens does.", model.max_length)
        self.agent = Agent(model, recipe, recipe.rollout)
        self.code |= self.agent.toolbox.code
        rollout = recipe.rollout
        if rollout.ahead and recipe.environment:
            raise SettingsError("rollout.ahead cannot know a prompt before its environment's `reset` has run.")
        if rollout.server:
            self.agent.remote = RemoteSampler(model, rollout, rollout, Path(recipe.output).expanduser())
        elif stray := [key for key, usual in ServerSettings() if getattr(rollout, key) != usual]:
            raise SettingsError(f"rollout.{stray[0]} has no effect without rollout.server.")

    @classmethod
    def read(cls, source: Any, settings: Any, split: str, bare: bool = False) -> Examples:
        return read_examples(source, policy_shapes(settings, answers=False, bare=bare), settings, split)

    @classmethod
    def reader(cls, recipe: Any) -> Callable[[Any, Any, str], Any]:
        return partial(cls.read, bare=True) if recipe.environment else cls.read

    def prompts(self, data: Examples, samples: bool = True, answers: bool = False) -> Lazy:
        """The usable rows, each with its place."""

        def encode(row: Exchange) -> None:
            if samples:
                self.model.dialogues.prompts([self.agent.prompt_of(row)], 1)
            if answers:
                self.model.dialogues.answer(row.prompt, row.completion or "")

        if samples:
            self.agent.check(data, self.recipe.data.unused)
        usable = self.usable_rows(data, encode)
        return Lazy(len(usable), lambda place: (usable[place], data[usable[place]]))


def open_beside(policy: Policy, source: Source, key: str) -> Policy:
    """A frozen model that reads the policy's token ids. `key` is the setting that names it."""
    other = open_frozen(Policy, source, policy.backbone.placement, key)
    if not policy.backbone.tokenizer.get_vocab().items() <= other.backbone.tokenizer.get_vocab().items():
        raise SettingsError(f"{key} must read the policy's tokens, and {source.name} has another tokenizer.")
    share_equal_weights(other, policy)
    return other
