"""Mean pooling for a classifier that reads only the first token, as one more layer of the same architecture.

With zero queries and keys, attention is uniform. With identities for the values and the output, it gives each token the
mean of all. That is made so large that the residual vanishes beside it, and the layer norm scales it back.
"""

import copy
from typing import Any

import torch
from torch import nn

from regraft.engine.passes import transformer_layers

# Their layers end in a norm, and begin with the linear layers of the query, the key, the value and the output.
# MPNet's position bias makes the mean a weighted one.
MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "electra", "distilbert", "mpnet")
GAIN = 256.0  # fp16 still holds the states.
MANIFEST_KEY = "averaging_layer"


def can_average(config: Any) -> bool:
    is_quantized = getattr(config, "quantization_config", None)
    return config.model_type in MODEL_TYPES and not (getattr(config, "is_decoder", False) or is_quantized)


def has_native_mean(config: Any) -> bool:
    """Whether transformers' classifier can be made to read the mean. ModernBERT's has a setting for it."""
    return can_average(config) or hasattr(config, "classifier_pooling")


@torch.no_grad()
def append_averaging_layer(network: Any) -> None:
    config = network.config
    layers: Any = transformer_layers(network.base_model, config.num_hidden_layers)
    layer = copy.deepcopy(layers[-1], {id(config): config}).requires_grad_(False)
    for weight in layer.parameters():
        weight.zero_()
    for module in layer.modules():
        if isinstance(module, nn.LayerNorm):
            module.weight.fill_(1)
        elif isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "layer_idx", None), int):
            module.layer_idx = len(layers)
    _, _, value, output, *_ = (module for module in layer.modules() if isinstance(module, nn.Linear))
    value.weight.fill_diagonal_(1)
    output.weight.fill_diagonal_(GAIN)
    layers.append(layer)
    config.num_hidden_layers += 1
