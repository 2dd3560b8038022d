"""PPO's value model: for each token of a completion, the return expected before it is chosen."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from regraft.core.errors import ModelError
from regraft.core.tokens import Tokens
from regraft.engine.logits.logprobs import map_reads
from regraft.generation.policy import Policy
from regraft.models.reward_model import RewardModel


class Critic(nn.Module):
    def __init__(self, policy: Policy, scorer: RewardModel | None = None) -> None:
        """A value head on a shared-weight copy of the policy; or `scorer`, with its head applied at every token."""
        super().__init__()
        self.scorer = scorer
        if scorer is None:
            self.backbone = policy.shared_weight_copy().backbone
            self.backbone.network = self.backbone.engine.trunk.network
            self.head = nn.Linear(self.backbone.engine.width, 1, device=policy.device)
            nn.init.zeros_(self.head.weight)
            nn.init.zeros_(self.head.bias)
        else:
            _check_compatible(scorer, policy)
        self.engine = self.backbone.engine if scorer is None else scorer.backbone.engine
        self.eval()

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """Each completion token's value: [sequences, max trained tokens], padded with zeros."""
        return map_reads(self.engine, sequences, lambda states, _: self._values(states))

    def _values(self, states: Tensor) -> Tensor:
        return torch.as_tensor(self.head(states))[:, 0] if self.scorer is None else self.scorer.finish(states)


def _check_compatible(scorer: RewardModel, policy: Policy) -> None:
    name, limit = scorer.settings.name, scorer.backbone.engine.trunk.max_positions
    if not policy.backbone.tokenizer.get_vocab().items() <= scorer.backbone.tokenizer.get_vocab().items():
        raise ModelError(f"The critic {name} has another vocabulary than the policy, whose token ids it must read.")
    if not scorer.backbone.engine.causal or scorer.pooling != "last":
        raise ModelError(f"The critic {name} must be a decoder that is read at its last token, or it would see ahead.")
    if limit and limit < policy.max_length:
        raise ModelError(f"The critic {name} reads at most {limit} tokens. Lower model.max_length to that.")
