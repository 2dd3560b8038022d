"""The tasks and the kinds of model, by name. Each is imported only when it is asked for, as torch is."""

import inspect
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from regraft.errors import SettingsError
from regraft.settings import IMPORT_PATH

if TYPE_CHECKING:
    from regraft.tasks import Kind, Task

TASKS = {
    "embed": "regraft.retrieval.embed_task:EmbedTask",
    "rerank": "regraft.retrieval.rerank_task:RerankTask",
    "reward": "regraft.preference.task:RewardTask",
    "tabular": "regraft.tables.task:TabularTask",
    "sft": "regraft.policy.sft:SftTask",
    "dpo": "regraft.policy.dpo:DpoTask",
    "kto": "regraft.policy.kto:KtoTask",
    "distill": "regraft.policy.distill:DistillTask",
    "ppo": "regraft.rl.ppo:PpoTask",
    "grpo": "regraft.rl.grpo:GrpoTask",
}
KINDS = {
    "embed": "regraft.retrieval.usage:EMBEDDER",
    "rerank": "regraft.retrieval.usage:RERANKER",
    "reward": "regraft.preference.usage:REWARD_MODEL",
    "tabular": "regraft.tables.usage:TABLE_MODEL",
    "policy": "regraft.policy.usage:POLICY",
}


def refuse_unknown_task(name: object) -> None:
    if not (str(name) in TASKS or callable(name) or IMPORT_PATH.fullmatch(str(name))):
        problem = "task is required" if name is None else f"There is no task {name!r}"
        raise SettingsError(f"{problem}. Set it to one of: {', '.join(TASKS)}; or to your own, as file.py:Name.")


def find_task(name: object) -> "type[Task]":
    from regraft.tasks import Task
    from regraft.user_code import load, name_of

    refuse_unknown_task(name)
    if isinstance(name, str) and name in TASKS:
        return cast(type[Task], resolve_name(TASKS[name]))
    task: type[Task] = load(name)
    if not (inspect.isclass(task) and issubclass(task, Task)):
        raise SettingsError(f"The task {name_of(task)} must be a subclass of regraft.Task.")
    if inspect.isabstract(task) or getattr(getattr(task, "model_type", None), "kind", None) not in KINDS:
        raise SettingsError(f"The task {task.__name__} needs a `stream`, and a `model_type` such as regraft.Embedder.")
    return task


def find_kind(name: str) -> "Kind":
    kind: Kind = resolve_name(KINDS[name])
    return kind
