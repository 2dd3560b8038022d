"""The `loss.*` settings of `task=dpo`, and the mathematics of each loss on pairs."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.data.shapes.reader import Examples
from regraft.training.loss import LossSettings
from regraft.training.recipe import Recipe

OWN_DEFAULTS = {"simpo": {"beta": 2.0}, "orpo": {"sft_weight": 1.0}}
ONLY_FOR = {"gamma": ("simpo",), "label_smoothing": ("sigmoid", "simpo"), "reference": ("sigmoid", "hinge", "ipo")}


class DpoLoss(LossSettings):
    name: Literal["sigmoid", "hinge", "ipo", "simpo", "orpo"] = Field(
        "sigmoid", description="DPO's loss, SLiC's, IPO's, SimPO's or ORPO's. The last two need no reference."
    )
    beta: PositiveFloat = Field(
        0.1, description="The larger, the closer the policy stays to the reference. For `simpo` it is 2 unless given."
    )
    gamma: NonNegativeFloat = Field(0.5, description="`simpo`: the margin that it aims for.")
    label_smoothing: float = Field(
        0.0, ge=0, lt=0.5, description="The share of pairs that are taken to be the wrong way round."
    )
    sft_weight: NonNegativeFloat = Field(
        0.0, description="Of the chosen answers' cross-entropy. For `orpo` it is 1 unless given."
    )
    reference: str | None = Field(
        None, description="A model with the same tokenizer. Default: the policy as it starts."
    )

    @property
    def has_reference(self) -> bool:
        return self.name in ONLY_FOR["reference"]

    def replaced_by_function(self) -> list[str]:
        return [key for key in super().replaced_by_function() if key not in ("sft_weight", "reference")]

    def resolve(self, data: Examples, recipe: Recipe) -> Self:
        if any(row.margin for row in data):
            log.warning("DPO does not use the data's margins.")
        for key, names in ONLY_FOR.items():
            if self.name not in names and getattr(self, key) != type(self).model_fields[key].default:
                raise SettingsError(f"loss.{key} has no effect with loss.name={self.name}.")
        return self.updated(
            {k: own for k, own in OWN_DEFAULTS.get(self.name, {}).items() if k not in self.model_fields_set}
        )

    def ratios(self, own: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        """Each answer's implicit reward, over beta. All are [pairs, 2], chosen first."""
        return (own - reference) / (1 if self.name in ("sigmoid", "hinge") else lengths)

    def of(self, ratios: Tensor) -> Tensor:
        """[pairs]"""
        if self.name == "orpo":
            log_odds = ratios - (-ratios.clamp(max=-1e-7).expm1()).log()
            return -self.beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        difference = ratios[:, 0] - ratios[:, 1] - self.gamma / self.beta * (self.name == "simpo")
        return preference_loss(difference, self.beta, self.name, self.label_smoothing)


def preference_loss(difference: Tensor, beta: float, name: str, smoothing: float = 0.0) -> Tensor:
    """[pairs], from the chosen answer's log-ratio less the rejected one's: [pairs]."""
    if name == "ipo":
        return (difference - 1 / (2 * beta)) ** 2
    if name == "hinge":
        return (1 - beta * difference).relu()
    return -(1 - smoothing) * logsigmoid(beta * difference) - smoothing * logsigmoid(-beta * difference)
