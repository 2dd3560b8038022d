"""What the tasks of policies and reward models share: runs that an earlier release began read and cut as they did."""

from collections.abc import Mapping
from typing import Any

from regraft.data.dialogues import reads_as_released
from regraft.data.splits.stored import Splits
from regraft.training.task import RunData, Task


class DialogueTask(Task):
    @classmethod
    def earlier_defaults(cls, recorded: Mapping[str, Any]) -> dict[str, Any]:
        return {key: recorded[key] for key in recorded.keys() & {"rollout.max_new_tokens"}}

    @classmethod
    def read_data(cls, recipe: Any, splits: Splits) -> RunData:
        token = reads_as_released.set(splits.release is not None)
        try:
            return super().read_data(recipe, splits)
        finally:
            reads_as_released.reset(token)
