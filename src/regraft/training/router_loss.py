"""An MoE's load-balancing loss (Switch Transformer), as transformers computes it on one batch."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from regraft.core.errors import SettingsError, summarize
from regraft.core.tokens import Tokens
from regraft.engine.encoder_decoder import EncoderDecoderTrunk
from regraft.engine.engine import Engine
from regraft.models.model import Model
from regraft.training.objective import LastPart, Update


class RouterLoss:
    def __init__(self, engine: Engine, weight: float) -> None:
        self.engine, self.weight, config = engine, weight, engine.trunk.config
        if isinstance(engine.trunk, EncoderDecoderTrunk):
            raise SettingsError("There is no router loss for an encoder-decoder. Set train.router_loss=0.")
        self.top_k: Any = getattr(config, "num_experts_per_tok", None) or getattr(config, "moe_k", None)
        try:
            with torch.no_grad():
                self._loss(engine.trunk.trial_sequences())
        except (AttributeError, TypeError, RuntimeError) as error:
            problem = f"A {config.model_type} model shows no routers ({summarize(error)})"
            raise SettingsError(f"{problem}. Set train.router_loss=0.") from error

    def added_to(self, update: Update) -> Update:
        """Add this loss to an update as an extra part over all its sequences, since it is no sum over examples."""

        def parts() -> Iterator[Mapping[str, Tensor]]:
            with self.engine.recording_trained() as trained:
                yield from map(dict, update.parts())  # As plain dicts, so that none is a LastPart.
            if trained:
                loss = self._loss([Tokens(s.ids + s.labels[-1:], s.segments) for s in trained]) * update.divisor
                yield LastPart({"loss": self.weight * loss, "router_loss": loss}, self.engine)

        return update._replace(parts=parts)

    def _loss(self, sequences: list[Tokens]) -> Tensor:
        def expert_totals(logits: Tensor) -> Tensor:
            """[2, experts]: how often one sequence is routed to each expert, and that expert's summed probability."""
            probabilities = logits.flatten(0, 1).softmax(-1)
            routed = torch.zeros_like(probabilities).scatter(1, probabilities.topk(self.top_k).indices, 1)
            return torch.stack([routed.sum(0), probabilities.sum(0)])

        totals = self.engine.map(sequences, lambda hidden: list(map(expert_totals, hidden.each())), routers=True)
        counts, probability = totals.sum(0)
        decisions = counts.detach().sum() / self.top_k
        loss: Tensor = torch.dot(counts.detach(), probability) * len(counts) / decisions.square()
        return loss


def router_losses(model: Model, configured_weight: float | None) -> list[RouterLoss]:
    losses = []
    for backbone in model.backbones:
        config, weight = backbone.engine.trunk.config, configured_weight
        if weight is None and getattr(config, "output_router_logits", False):
            # Some configs have these keys, though their models are balanced in another way.
            modules = map(inspect.getmodule, type(backbone.network).__mro__)
            if any(hasattr(module, "load_balancing_loss_func") for module in modules):
                weight = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", 0)
        if weight and any(parameter.requires_grad for parameter in backbone.parameters()):
            losses.append(RouterLoss(backbone.engine, weight))
    return losses
