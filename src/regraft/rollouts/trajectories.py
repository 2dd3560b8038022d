"""A trajectory: the turns that were sampled for one prompt, with what tools and users said between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from regraft.core.media import vocabulary_ids
from regraft.core.tokens import Chat, Dialogue, Tokens, merge_turns
from regraft.data.chats import as_messages
from regraft.generation.policy import Completion, Policy
from regraft.rollouts.settings import AgentSettings

SAMPLES_LOGGED = 4  # How many samples of each step are logged.


@dataclass
class Trajectory:
    row: int  # Its row number in the data, from 1.
    columns: Mapping[str, Any]
    prompt: Dialogue
    turns: list[Completion] = field(default_factory=list)
    messages: Chat | None = None  # All that followed the prompt, where there are tools or an environment.
    text: str = ""  # Those messages as one text, with the calls as they were written.
    ended: bool = False  # Whether it ended by itself rather than at a limit.
    stop_text: str | None = None  # The stop text that ended its last turn.
    failed: str | None = None  # Why its agent or environment did not finish. It then has no reward, and maybe no turn.
    tool_calls: int = 0
    tool_errors: int = 0
    references: Sequence[str] = ()  # The row's, for a judge.
    environment: Any = None  # It is set only in the main process.
    environment_rewards: dict[str, Any] = field(default_factory=dict)  # By the environment's name, or as `agent`.

    @property
    def completion(self) -> Dialogue:
        return self.turns[0].text if self.messages is None else self.messages

    @property
    def sequences(self) -> list[Tokens]:
        """The sequences to train on. Their labels are all the sampled tokens, in order, and no others."""
        return [
            replace(sequence, source=source)
            for source, turns in groupby(self.turns, lambda turn: turn.prompt.source)
            for sequence in merge_turns((turn.prompt.ids, tuple(turn.sample.ids), False) for turn in turns)
        ]

    @property
    def ids(self) -> list[int]:
        """The ids after the first prompt, or only the sampled ones if the template rewrote earlier turns."""
        if not self.turns:
            return []
        first, last = self.turns[0], self.turns[-1]
        ids = [*vocabulary_ids(last.prompt.ids)[len(first.prompt) :], *last.sample.ids]
        return ids if len(self.turns) == 1 or len(self.sequences) == 1 else self.sampled("ids")

    def sampled(self, name: str) -> list[Any]:
        """The field `name` of each turn's sample, concatenated."""
        return [value for turn in self.turns for value in getattr(turn.sample, name)]

    def number_calls(self, reply: dict[str, Any]) -> None:
        """Give ids to the latest turn's calls. Some templates write them, so they must not be random."""
        for number, call in enumerate(reply.get("tool_calls", ())):
            call["id"] = f"{len(self.turns):05}{number:04}"

    def as_record(self) -> dict[str, Any]:
        prompt = as_messages(self.prompt, lambda media: media)
        record = {"row": self.row, "prompt": prompt, "completion": self.completion, "ended": self.ended}
        return record | {"error": self.failed} if self.failed else record


def add_turn(
    policy: Policy, settings: AgentSettings, trajectory: Trajectory, turn: Completion, context: Dialogue
) -> None:
    trajectory.ended, trajectory.stop_text = turn.sample.ended, None
    if settings.stop:
        tail = policy.completion(context, turn.prompt, turn.sample, ()).text.removeprefix(turn.text)
        trajectory.stop_text = next((stop for stop in settings.stop if tail.startswith(stop)), None)
    if trajectory.stop_text and settings.keep_stop:
        turn = turn._replace(text=turn.text + trajectory.stop_text)
    trajectory.turns.append(turn)


def trajectory_metrics(trajectories: Sequence[Trajectory]) -> dict[str, list[float | None]]:
    """By the metric's name, a value for each trajectory."""
    metrics: dict[str, list[float | None]] = {
        "length": [len(trajectory.sampled("ids")) for trajectory in trajectories],
        "ended": [trajectory.ended for trajectory in trajectories],
    }
    if trajectories[0].messages is not None:
        metrics["turns"] = [len(trajectory.turns) for trajectory in trajectories]
        metrics["failed"] = [bool(trajectory.failed) for trajectory in trajectories]
        metrics["tool_calls"] = [trajectory.tool_calls for trajectory in trajectories]
        metrics["tool_errors"] = [trajectory.tool_errors for trajectory in trajectories]
    return metrics
