"""What a command asks of a run, and how that differs from what the run has recorded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from regraft.core.settings import flatten

# These change how a run is carried out and not what it learns. Data is compared by content, not by name.
MAY_DIFFER = re.compile(
    r"output|device|engine|model\.precision|parallel\..*|data\.(train|eval)(\..*\.(source|unused))?|"
    r"(data|model)\.unused|"
    r"train\.(max_tokens|recompute|save_every|eval_every|epochs|max_steps|tensorboard|trackers|keep_checkpoints)|"
    r"rollout\.(tool_timeout|tool_concurrency|patience|server(_timeout|_retries)?)"
)
REWARD_KEYS_THAT_MAY_DIFFER = ("timeout", "retries", "concurrency")
USER_CODE = re.compile(r"callbacks|tools|agent|environment(\..*)?|(.*\.)?function(\.options)?")


@dataclass(frozen=True)
class Plan:
    recipe: dict[str, Any]
    fingerprints: dict[str, str]  # They cover what the recipe only names: data, code and starting models.
    steps: int
    rows: dict[str, int]  # How many were `read`, `dropped` and `repeated`.
    card: dict[str, Any]  # For the model's card.
    defaults: dict[str, Any]  # By dotted key.
    summary: tuple[str, ...]  # Lines that say how the columns are used and which parameters are trained.
    bases: tuple[str, ...] = ()  # The names of the models that the trained one needs.
    may_differ: frozenset[str] = frozenset()  # Further settings that are not compared with the record.
    splits: dict[str, Any] = field(default_factory=dict)  # Arrays with each row's side or fold.
    pinned: dict[str, Any] = field(default_factory=dict)  # Settings that the run keeps unless a command gives them.
    upgraded_record: dict[str, Any] | None = None  # Stands in for a stored record of an older format.

    def differences(self, record: Mapping[str, Any]) -> list[str]:
        """The reasons why this plan cannot go on with the recorded run. Code may change once it has failed."""
        # A setting that the record lacks was added later, and its default is what the run did.
        before, now = self.defaults | flatten(record["recipe"]), self.defaults | flatten(self.recipe)
        reasons = [
            (key, f"{key} was {before.get(key)!r} and is now {now.get(key)!r}")
            for key in before | now
            if _comparable(before.get(key)) != _comparable(now.get(key))
            and not (MAY_DIFFER.fullmatch(key) or {key, key.partition(".")[0]} & self.may_differ)
        ]
        reasons += [(key, f"the content of {key} has changed") for key in self.changed_content(record)]
        if record.get("code_failed"):
            reasons = [(key, reason) for key, reason in reasons if not USER_CODE.fullmatch(key)]
        if self.steps < record["steps"] and not reasons:
            return [f"train.epochs and train.max_steps gave {record['steps']} steps and now give {self.steps}"]
        return [reason for _, reason in reasons]

    def changed_content(self, record: Mapping[str, Any]) -> list[str]:
        """The keys whose fingerprints differ. A recorded None matches any."""
        stored = record["fingerprints"]
        keys = sorted(stored | self.fingerprints)
        return [key for key in keys if stored.get(key, "") not in (None, self.fingerprints.get(key))]


def _comparable(value: Any) -> Any:
    """Normalize a value for comparison: groups in a list lose keys that may differ or are unset (maybe new)."""
    if isinstance(value, dict):
        keys = value.keys() - REWARD_KEYS_THAT_MAY_DIFFER
        if "://" in str(value.get("judge")) and "rubric" in value:  # A server may move: its model's name is compared.
            value = value | {"judge": "a server"}
        return {key: _comparable(value[key]) for key in keys if value[key] is not None}
    return list(map(_comparable, value)) if isinstance(value, list | tuple) else value
