"""The ensemble: each target's fitted members, and their shares of its blend."""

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
from regraft.tasks.tables.ensemble.inputs import MemberInputs, Tensors, member_inputs
from regraft.tasks.tables.ensemble.linear import Linear, PlainLinear
from regraft.tasks.tables.ensemble.log_scale import on_target_scale
from regraft.tasks.tables.ensemble.member import CrossValidation, Member
from regraft.tasks.tables.ensemble.mlp import Mlp
from regraft.tasks.tables.ensemble.trees import StackedTrees, Trees

FORMAT, FILE = 1, "members.safetensors"
BASE = "linear"  # The member whose outputs the stacked trees read.
# In the order of the saved shares.
MEMBERS: dict[str, type[Member]] = {
    "plain linear": PlainLinear,
    BASE: Linear,
    "trees": Trees,
    "stacked trees": StackedTrees,
    "network": Mlp,
}
FITTED_MEMBERS = (BASE, "trees", "stacked trees", "network")
SELECTION_ROUNDS = 20


class Ensemble(nn.Module):
    """Each target's members and their shares. In its methods, `index` is a target's index in the schema."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema, self.num_folds = schema, 0
        self.shares = nn.Parameter(torch.zeros(len(schema.targets), len(MEMBERS)))
        self.input_statistics: Tensors = {}
        self.members: list[dict[str, Member]] = [{} for _ in schema.targets]
        self.reads_text_vectors = True  # False if there was no time to encode the texts.
        self.leaderboard: list[dict[str, Any]] = []

    def inputs(self, features: Mapping[str, Features]) -> MemberInputs:
        return member_inputs(self.schema.inputs, features, self.input_statistics)

    def member_shares(self, index: int) -> dict[str, float]:
        return dict(zip(MEMBERS, self.shares[index].tolist(), strict=True))

    def fold_outputs(self, index: int, name: str, fold: int, inputs: MemberInputs) -> Tensor:
        members = self.members[index]
        if isinstance(members[name], StackedTrees):
            inputs = inputs._replace(stacked=on_target_scale(members[BASE], fold, inputs))
        return on_target_scale(members[name], fold, inputs)

    def member_outputs(self, index: int, name: str, inputs: MemberInputs) -> Tensor:
        return torch.stack([self.fold_outputs(index, name, fold, inputs) for fold in range(self.num_folds)]).mean(0)

    def blend(self, index: int, outputs: Mapping[str, Tensor], num_rows: int) -> Tensor:
        """The members' weighted mean, shifted by the class weights as a network's logits would be."""
        target, shares = self.schema.targets[index], self.member_shares(index)
        offsets = (shares[name] * (output - target.unweighted().prior_outputs()) for name, output in outputs.items())
        return sum(offsets, target.prior_outputs().expand(num_rows, -1))

    def outputs(self, features: Mapping[str, Features], num_rows: int) -> list[Tensor]:
        inputs, blends = self.inputs(features) if any(self.members) else None, []
        for index in range(len(self.members)):
            shares = self.member_shares(index)
            outputs = {name: self.member_outputs(index, name, inputs) for name in shares if shares[name] and inputs}
            blends.append(self.blend(index, outputs, num_rows))
        return blends

    def choose_shares(self, index: int, out_of_fold: Mapping[str, Tensor], cv: CrossValidation) -> None:
        """Greedy selection with replacement (Caruana et al., 2004). Out of fold, no single member beats the result."""
        picks, total, losses = list[str](), torch.zeros(()), []
        for count in range(1, SELECTION_ROUNDS + 1):
            loss, name = min((cv.loss((total + outputs) / count), name) for name, outputs in out_of_fold.items())
            picks.append(name)
            losses.append(loss)
            total = total + out_of_fold[name]
        picks = picks[: losses.index(min(losses)) + 1]
        self.shares.data[index] = torch.tensor([picks.count(name) / len(picks) for name in MEMBERS])

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the ensemble, and return its entry in the manifest."""
        tensors = {f"design/{key}": tensor for key, tensor in self.input_statistics.items()}
        for index, members in enumerate(self.members):
            for name, member in members.items():
                tensors |= {f"{index}/{name}/{key}": tensor for key, tensor in member.tensors.items()}
        save_file({"shares": self.shares.data, **tensors}, folder / FILE)
        entry = {"format": FORMAT, "members": list(map(list, self.members)), "folds": self.num_folds}
        return entry | {"reads_text_vectors": self.reads_text_vectors, "leaderboard": self.leaderboard}

    def read(self, source: Source) -> None:
        saved, tensors = source.manifest["ensemble"], source.tensors(FILE)
        if saved["format"] > FORMAT:
            raise ModelError(f"The ensemble in {source.name} is from a later release of regraft. Upgrade to open it.")

        def with_prefix(prefix: str) -> Tensors:
            return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}

        self.shares.data.copy_(tensors["shares"])
        self.input_statistics, self.num_folds = with_prefix("design/"), saved["folds"]
        self.reads_text_vectors, self.leaderboard = saved["reads_text_vectors"], saved["leaderboard"]
        self.members = [
            {name: MEMBERS[name](with_prefix(f"{index}/{name}/")) for name in names}
            for index, names in enumerate(saved["members"])
        ]
