"""The tasks and the kinds of model, by name. Each is imported only when it is asked for."""

from pkgutil import resolve_name

from regraft.errors import SettingsError
from regraft.tasks import Kind, Task

TASKS = {
    "embed": "regraft.retrieval.embed_task:EmbedTask",
    "rerank": "regraft.retrieval.rerank_task:RerankTask",
    "reward": "regraft.preference.task:RewardTask",
    "tabular": "regraft.tables.task:TabularTask",
    "sft": "regraft.policy.sft:SftTask",
    "dpo": "regraft.policy.dpo:DpoTask",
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


def find_task(name: object) -> type[Task]:
    if not (isinstance(name, str) and name in TASKS):
        problem = "task is required" if name is None else f"There is no task {name!r}"
        raise SettingsError(f"{problem}. Set it to one of: {', '.join(TASKS)}.")
    task: type[Task] = resolve_name(TASKS[name])
    return task


def find_kind(name: str) -> Kind:
    kind: Kind = resolve_name(KINDS[name])
    return kind
