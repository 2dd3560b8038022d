"""Which weights a run trains: the model's, less the frozen ones, and those of the modules that objectives hold."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from regraft.core.errors import SettingsError
from regraft.core.user_code import UserFunction
from regraft.engine.replay import autograd_nodes
from regraft.models.backbone import Backbone
from regraft.training.objective import Stream
from regraft.training.optimizer import ParameterGroup


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze the matching weights. Patterns match whole components, so `layers.1` does not match `layers.10`."""
    named = model.named_parameters(remove_duplicate=False)
    weights = {name.removeprefix("backbone.network."): weight for name, weight in named}
    for pattern in patterns:
        matched = [name for name in weights if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]
        if not matched:
            names = list(weights)
            examples = ", ".join(dict.fromkeys([*names[:: len(names) // 4 + 1], names[-1]]))
            raise SettingsError(f"train.freeze: no weight's name matches {pattern!r}. The names are like: {examples}.")
        for name in matched:
            weights[name].requires_grad_(False)


def objective_modules(streams: Mapping[str, Stream]) -> dict[str, nn.Module]:
    """The modules among the objectives' attributes, by names that are the same after a restart."""
    modules: dict[str, nn.Module] = {}
    for stream in sorted(streams):
        for name, value in _attributes(streams[stream].objective):
            module = value.function if isinstance(value, UserFunction) else value
            if isinstance(module, nn.Parameter):
                raise SettingsError(f"An objective's {name} would not be trained. Put it in a torch module.")
            if isinstance(module, nn.Module) and module not in modules.values():
                modules[f"{stream}.{name}" if name in modules else name] = module
    return modules


def parameter_groups(modules: Mapping[str, nn.Module], rates: Mapping[str, float]) -> list[ParameterGroup]:
    """Group the weights by learning rate. Each gets the rate of its name's longest prefix in `rates`."""
    names: dict[nn.Parameter, str] = {}
    for prefix, module in modules.items():
        for name, weight in module.named_parameters(prefix):
            if weight.requires_grad:
                names.setdefault(weight, name)
    if all(".pooler." in name for name in names.values()):  # BERT has one even where nothing reads it.
        raise SettingsError("Every weight is frozen, so there is nothing to train. See train.freeze.")
    groups = {key: ParameterGroup({}, rate) for key, rate in rates.items()}
    for weight, name in names.items():
        groups[max(filter(name.startswith, groups), key=len)].parameters[name] = weight
    return list(groups.values())


def embedding_weights(modules: Mapping[str, nn.Module]) -> set[Tensor]:
    """The weights with a row for each token or category, output layers included."""
    layers = [layer for module in modules.values() for layer in module.modules()]
    tables: list[Any] = [layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    for network in (layer.network for layer in layers if isinstance(layer, Backbone)):
        tables += [network.get_input_embeddings(), network.get_output_embeddings()]
    return {weight for table in tables if table is not None for weight in table.parameters()}


def check_all_trained(loss: Tensor, trained: Collection[Tensor]) -> None:
    """Refuse a loss that depends on a trainable weight which the optimizer lacks, and so would silently not train."""
    known = set(trained)
    for node in autograd_nodes(loss):
        if isinstance(weight := getattr(node, "variable", None), nn.Parameter) and weight not in known:
            raise SettingsError(
                f"The loss depends on a weight of shape {list(weight.shape)} that would not be trained. Make it "
                "part of the loss or the objective, as a torch module; or freeze it with requires_grad_(False)."
            )


def _attributes(objective: object) -> Iterator[tuple[str, Any]]:
    for name, value in vars(objective).items():
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", item) for key, item in items)
        else:
            yield name, value
