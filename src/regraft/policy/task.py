"""What the tasks that train a policy have in common."""

from functools import cached_property
from typing import Any

from regraft.policy.model import Policy
from regraft.tasks import Task


class PolicyTask(Task):
    model_type = Policy
    model: Policy

    def __init__(self, model: Policy, recipe: Any) -> None:
        super().__init__(model, recipe)
        templated = getattr(recipe.data, "template", None)
        model.prompting = recipe.data.model_dump(include={"template", "target", "chat"}) if templated else {}

    @classmethod
    def main_metric(cls, data: Any) -> str:
        return "loss"

    @cached_property
    def reference(self) -> Policy:
        """The policy as it starts. It must be asked for before the first step."""
        return self.model.reference()
