"""The layers that may follow an embedder's pooling. sentence-transformers calls them modules."""

from typing import Any

import torch
from torch import Tensor, nn

from regraft.core.errors import ModelError


class Stage(nn.Module):
    """A layer after pooling. Classes and parameters have sentence-transformers' names, so the files fit both."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config


class Normalize(Stage):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class LayerNorm(Stage):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        return torch.as_tensor(self.norm(vectors))


class Dropout(Stage):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.dropout(vectors, self.config.get("dropout", 0.2), self.training)


class Dense(Stage):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        inputs, outputs = config["in_features"], config["out_features"]
        path = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, path.rpartition(".")[2], None)
        if not (path.startswith("torch.nn.") and isinstance(activation, type) and issubclass(activation, nn.Module)):
            raise ModelError(f"A dense layer's activation must be one of torch.nn, not {path}.")
        self.linear = nn.Linear(inputs, outputs, bias=config.get("bias", True))
        self.activation_function = activation()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


def projection(weight: Tensor) -> Dense:
    """A matmul with this weight: no bias and no activation."""
    sizes = {"in_features": weight.shape[1], "out_features": weight.shape[0]}
    with torch.random.fork_rng([]):
        dense = Dense(sizes | {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"})
    dense.linear.weight.data = weight
    return dense


STAGES: dict[str, type[Stage]] = {stage.__name__: stage for stage in (Dense, Dropout, LayerNorm, Normalize)}
