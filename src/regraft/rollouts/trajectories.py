"""A trajectory: the turns that were sampled for one prompt, with what tools and users said between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regraft.core.tokens import Chat, Dialogue, Tokens, merge_turns
from regraft.data.chats import without_template_inputs
from regraft.generation.policy import Completion

SAMPLES_LOGGED = 4  # Of each step.


@dataclass
class Trajectory:
    row: int  # In the data, from 1.
    columns: Mapping[str, Any]
    prompt: Dialogue
    turns: list[Completion] = field(default_factory=list)
    messages: Chat | None = None  # All that followed the prompt, where there are tools or an environment.
    text: str = ""  # The same as one text, with the calls as they were written.
    ended: bool = False  # By itself, and not at a limit.
    stop_text: str | None = None  # That ended its last turn.
    tool_calls: int = 0
    tool_errors: int = 0
    environment: Any = None  # Only in the process that runs users' code.
    own_rewards: dict[str, Any] = field(default_factory=dict)  # Its environment's, by that one's name.

    @property
    def completion(self) -> Dialogue:
        return self.turns[0].text if self.messages is None else self.messages

    @property
    def sequences(self) -> list[Tokens]:
        """They score every token that was sampled, in order, and no other."""
        return merge_turns([(turn.prompt.ids, tuple(turn.sample.ids), False) for turn in self.turns])

    @property
    def ids(self) -> list[int]:
        """All that followed the first prompt. Where the template rewrote earlier turns, only what was sampled."""
        first, last = self.turns[0], self.turns[-1]
        whole = [*last.prompt.ids[len(first.prompt) :], *last.sample.ids]
        return whole if len(self.turns) == 1 or len(self.sequences) == 1 else self.sampled("ids")

    def sampled(self, name: str) -> list[Any]:
        """That field of each turn's sample, joined."""
        return [value for turn in self.turns for value in getattr(turn.sample, name)]

    def as_record(self) -> dict[str, Any]:
        return {
            "row": self.row,
            "prompt": without_template_inputs(self.prompt),
            "completion": self.completion,
            "ended": self.ended,
        }


def trajectory_metrics(trajectories: Sequence[Trajectory]) -> dict[str, list[float | None]]:
    """A number for each trajectory, by its name in the metrics."""
    found: dict[str, list[float | None]] = {
        "length": [len(own.sampled("ids")) for own in trajectories],
        "ended": [own.ended for own in trajectories],
    }
    if trajectories[0].messages is not None:
        found["turns"] = [len(own.turns) for own in trajectories]
        found |= {name: [getattr(own, name) for own in trajectories] for name in ("tool_calls", "tool_errors")}
    return found
