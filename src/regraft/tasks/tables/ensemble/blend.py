"""The fitted members of each target, and their weights in its blend."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from regraft.core.errors import ModelError
from regraft.models.loading.source import Source
from regraft.tasks.tables.columns.schema import Schema
from regraft.tasks.tables.columns.types import Features
from regraft.tasks.tables.ensemble.design import Design, Tensors, design_of
from regraft.tasks.tables.ensemble.linear import Linear, PlainLinear
from regraft.tasks.tables.ensemble.member import Job, Member
from regraft.tasks.tables.ensemble.network import Network
from regraft.tasks.tables.ensemble.trees import StackedTrees, Trees

FORMAT, FILE = 1, "members.safetensors"
BASE = "linear"
# In the order of their fitting.
MEMBERS: dict[str, type[Member]] = {
    "plain linear": PlainLinear,
    BASE: Linear,
    "trees": Trees,
    "stacked trees": StackedTrees,
    "network": Network,
}
PICKS = 20


class Ensemble(nn.Module):
    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema, self.folds = schema, 0
        self.shares = nn.Parameter(torch.zeros(len(schema.targets), len(MEMBERS)))
        self.fitted: Tensors = {}  # For the design.
        self.members: list[dict[str, Member]] = [{} for _ in schema.targets]
        self.reads_text_vectors = True  # Unless there was no time to make them.
        self.leaderboard: list[dict[str, Any]] = []

    def design(self, features: Mapping[str, Features]) -> Design:
        return design_of(self.schema.inputs, features, self.fitted)

    def of_fold(self, number: int, name: str, fold: int, design: Design) -> Tensor:
        """One member's outputs for the target of that `number`."""
        members, base = self.members[number], torch.empty(0)
        if isinstance(members[name], StackedTrees):
            base = members[BASE].outputs(fold, design, base)
        return members[name].outputs(fold, design, base)

    def of_member(self, number: int, name: str, design: Design) -> Tensor:
        """The mean of its folds."""
        return torch.stack([self.of_fold(number, name, fold, design) for fold in range(self.folds)]).mean(0)

    def of_members(self, number: int, design: Design) -> dict[str, Tensor]:
        """Of those in the blend."""
        shares = dict(zip(MEMBERS, self.shares[number].tolist(), strict=True))
        return {name: self.of_member(number, name, design) for name in self.members[number] if shares[name]}

    def blended(self, number: int, outputs: Mapping[str, Tensor], rows: int) -> Tensor:
        """As a decoder's outputs, which class weights tilt."""
        target, shares = self.schema.targets[number], dict(zip(MEMBERS, self.shares[number].tolist(), strict=True))
        start = target.start().expand(rows, -1)
        return sum((shares[name] * (own - target.plain().start()) for name, own in outputs.items()), start)

    def outputs(self, features: Mapping[str, Features], rows: int) -> list[Tensor]:
        design = self.design(features) if any(self.members) else None
        each = (self.of_members(number, design) if design else {} for number in range(len(self.members)))
        return [self.blended(number, own, rows) for number, own in enumerate(each)]

    def choose_shares(self, number: int, out_of_fold: Mapping[str, Tensor], job: Job) -> None:
        """Picks members one by one, with replacement (Caruana et al., 2004). The result is no worse than any one."""
        picked, total, tried = list[str](), torch.zeros(()), []
        for count in range(1, PICKS + 1):
            loss, name = min((job.loss((total + own) / count), name) for name, own in out_of_fold.items())
            picked, total = [*picked, name], total + out_of_fold[name]
            tried.append(loss)
        picked = picked[: tried.index(min(tried)) + 1]
        self.shares.data[number] = torch.tensor([picked.count(name) / len(picked) for name in MEMBERS])

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns what the manifest needs."""
        tensors = {"shares": self.shares.data} | {f"design/{key}": own for key, own in self.fitted.items()}
        for number, members in enumerate(self.members):
            for name, member in members.items():
                tensors |= {f"{number}/{name}/{key}": own for key, own in member.tensors.items()}
        save_file(tensors, folder / FILE)
        facts = {"folds": self.folds, "reads_text_vectors": self.reads_text_vectors, "leaderboard": self.leaderboard}
        return {"format": FORMAT, "members": list(map(list, self.members)), **facts}

    def read(self, source: Source) -> None:
        saved, tensors = source.manifest["ensemble"], source.tensors(FILE)
        if saved["format"] > FORMAT:
            raise ModelError(f"The ensemble in {source.name} is from a later release of regraft. Upgrade to open it.")

        def under(prefix: str) -> Tensors:
            return {key.removeprefix(prefix): own for key, own in tensors.items() if key.startswith(prefix)}

        self.shares.data.copy_(tensors["shares"])
        self.fitted, self.folds = under("design/"), saved["folds"]
        self.reads_text_vectors, self.leaderboard = saved["reads_text_vectors"], saved["leaderboard"]
        self.members = [
            {name: MEMBERS[name](under(f"{number}/{name}/")) for name in names}
            for number, names in enumerate(saved["members"])
        ]
