"""A mixture's load-balancing loss (Switch Transformer), as transformers takes it of one batch."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from regraft.core.errors import SettingsError, summarize
from regraft.core.tokens import Tokens
from regraft.engine.engine import Engine, Hidden
from regraft.engine.probe import trial_sequences
from regraft.models.model import Model
from regraft.training.objective import LastPart, Update


class RouterLoss:
    def __init__(self, engine: Engine, weight: float) -> None:
        self.engine, self.weight, config = engine, weight, engine.trunk.config
        self.chosen: Any = getattr(config, "num_experts_per_tok", None) or getattr(config, "moe_k", None)
        try:
            with torch.no_grad():
                self._of(trial_sequences(engine.trunk))
        except (AttributeError, TypeError, RuntimeError) as error:
            problem = f"A {config.model_type} model shows no routers ({summarize(error)})"
            raise SettingsError(f"{problem}. Set train.router_loss=0.") from error

    def added_to(self, update: Update) -> Update:
        """It is no sum over examples, so it is one more part: over all the sequences that the others trained on."""

        def parts() -> Iterator[Mapping[str, Tensor]]:
            with self.engine.recording_trained() as trained:
                yield from map(dict, update.parts())  # None of them is the last any more.
            if trained:
                loss = self._of([Tokens(own.ids + own.labels[-1:], own.segments) for own in trained]) * update.divisor
                yield LastPart({"loss": self.weight * loss, "router_loss": loss}, self.engine)

        return update._replace(parts=parts)

    def _of(self, sequences: list[Tokens]) -> Tensor:
        def sums(hidden: Hidden) -> list[Tensor]:
            """For each sequence, how often each expert is chosen and its summed probability: [2, experts]."""
            probabilities = (logits.flatten(0, 1).softmax(-1) for logits in hidden.each())
            return [
                torch.stack([torch.zeros_like(own).scatter(1, own.topk(self.chosen).indices, 1).sum(0), own.sum(0)])
                for own in probabilities
            ]

        chosen, probability = self.engine.map(sequences, sums, routers=True).sum(0)
        decisions = chosen.detach().sum() / self.chosen
        loss: Tensor = torch.dot(chosen.detach(), probability) * len(chosen) / decisions.square()
        return loss


def router_losses(model: Model, asked: float | None) -> list[RouterLoss]:
    found = []
    for backbone in (own for own in model.backbones if any(weight.requires_grad for weight in own.parameters())):
        config = backbone.engine.trunk.config
        usual = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", 0)
        # Some configs have these keys, though their models are balanced in another way.
        modules = map(inspect.getmodule, type(backbone.network).__mro__)
        is_asked = getattr(config, "output_router_logits", False) and any(
            hasattr(own, "load_balancing_loss_func") for own in modules
        )
        if weight := usual * is_asked if asked is None else asked:
            found.append(RouterLoss(backbone.engine, weight))
    return found
