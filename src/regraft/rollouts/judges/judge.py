"""`rewards=[{judge: MODEL or URL, rubric: TEXT}]`: scores trajectories from 0 to 1, and counts those that it cannot."""

from collections.abc import Sequence
from typing import Any

from regraft.core.progress import log
from regraft.core.redaction import hide
from regraft.data.dialogues import as_chat
from regraft.generation.openai_api import is_url
from regraft.generation.policy import Policy
from regraft.models.by_name import locate
from regraft.rollouts.judges.local import LocalJudge
from regraft.rollouts.judges.question import Question, make_question
from regraft.rollouts.judges.server import ServerJudge
from regraft.rollouts.trajectories import Trajectory


class Judge:
    def __init__(self, name: str, settings: Any, policy: Policy) -> None:
        self.name, self._rubric, self._policy = name, settings.rubric, policy
        self._warned_of: set[str] = set()
        self.grader: LocalJudge | ServerJudge
        if is_url(settings.judge):
            self.grader = ServerJudge(settings, policy.world)
        else:
            self.grader = LocalJudge(locate(settings.judge), settings.rubric, policy)

    def __call__(self, trajectories: Sequence[Trajectory]) -> list[dict[str, Any]]:
        verdicts = self.grader.grade(list(map(self._question, trajectories)))
        for trajectory, (score, reason) in zip(trajectories, verdicts, strict=True):
            if score is None and (kind := reason.partition(":")[0]) not in self._warned_of:
                self._warned_of.add(kind)
                message = "The reward %s leaves a sample of row %d unscored, since %s. reward/%s/unscored counts such."
                log.warning(message, self.name, trajectory.row, hide(reason), self.name)
        return [{"score": score, "unscored": float(score is None), "verdict": hide(text)} for score, text in verdicts]

    def _question(self, trajectory: Trajectory) -> Question:
        prompt, reply = trajectory.prompt, trajectory.completion
        if isinstance(reply, str):
            read = self._policy.reader.message
            reply = as_chat(reply, "assistant") if isinstance(prompt, str) else [read(prompt, reply)]
        return make_question(self._rubric, prompt, reply, trajectory.references)
