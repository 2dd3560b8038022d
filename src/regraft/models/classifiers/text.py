"""A classifier of texts and pairs: transformers' sequence classifier, with the engine for its trunk."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from regraft.core.errors import DataError, ModelError
from regraft.core.tokens import Tokens
from regraft.data.label_set import LabelSet
from regraft.data.media.contents import read_input
from regraft.inputs.contents import fill_template
from regraft.inputs.pairs import encode_pairs
from regraft.models.classifiers.classifier import Classifier, ClassifierSettings
from regraft.models.embedders.embedder import find_description
from regraft.models.load_plan import Placement
from regraft.models.loading import averaging
from regraft.models.loading.network import head_names, load_config
from regraft.models.loading.source import Source
from regraft.models.model import FilesWriter, Floats, as_list
from regraft.models.scorer import Scorer, is_classifier
from regraft.models.settings import AdapterSettings

# A new head's hidden layer gives its activation values of this mean and spread, where tanh, ReLU and GELU are all
# nearly straight. So it passes on what the backbone knows.
LINEAR_MEAN, LINEAR_SPREAD = 0.5, 0.15


class TextClassifier(Classifier, Scorer):
    card = "A text classifier", "text-classification", 'model.predict(["a text"])'
    check_inputs: Sequence[Any] = ("My card has still not arrived. Where is it?", "A fine film.", "Thank you!")
    onnx_output = None
    pools_by_layer = True

    def __init__(self, source: Source, settings: ClassifierSettings, placement: Placement) -> None:
        super().__init__(source, settings, placement)
        if self.head is not None:
            self.config.num_labels = self.head.out_features
        self.read_labels(settings.problem_type)

    @property
    def config(self) -> Any:
        return self.backbone.network.config

    @cached_property
    def head_layers(self) -> list[nn.Linear]:
        """The head's linear layers that are in use, in the order in which they are called."""
        network = self.backbone.network
        heads = [self.head] if self.head is not None else map(network.get_submodule, head_names(network))
        layers = [layer for head in heads for layer in head.modules() if isinstance(layer, nn.Linear)]
        calls = self._trial(layers)
        if not calls:
            raise ModelError(f"The head of {self.source.name} has no plain linear layer.")
        return list(dict.fromkeys(layer for layer, _ in calls))  # A trunk may call its pooler too.

    @property
    def output_layer(self) -> nn.Linear:
        return self.head_layers[-1]

    def read_inputs(self, inputs: Iterable[Any], folder: Path | None = Path()) -> list[Any]:
        def read(value: Any) -> Any:
            return read_input(value, "An input", self.backbone.media_kinds.__contains__, folder)

        def read_pair(pair: Sequence[Any]) -> tuple[Any, ...]:
            if len(pair) != 2:
                raise DataError(f"A classifier takes texts, or pairs of two texts, not {pair!r:.60}.")
            return tuple(map(read, pair))

        return [read_pair(value) if isinstance(value, tuple | list) else read(value) for value in inputs]

    def tokenize(self, items: Sequence[Any]) -> list[Tokens]:
        """A pair is joined as the tokenizer joins it, which is what transformers' pipeline does."""
        texts = [item for item in items if isinstance(item, str)]
        pairs = [item for item in items if isinstance(item, tuple)]
        of_texts = iter(self.encoder.encode(texts) if texts else ())
        of_pairs = iter(encode_pairs(self.encoder, pairs, "") if pairs else ())

        def encode(item: Any) -> Tokens:
            if isinstance(item, str | tuple):
                return next(of_texts if isinstance(item, str) else of_pairs)
            return fill_template(self.encoder, ["", ""], [item], self.max_length)

        return self.count_truncated(list(map(encode, items)))

    def features(self, inputs: Sequence[Any]) -> Tensor:
        with _recording_inputs([self.output_layer]) as calls:
            self.all_logits(self.tokenize(inputs))
        return torch.cat([features.flatten(1) for _, features in calls])

    def forward(self, inputs: Sequence[Any]) -> Tensor:
        return self.all_logits(self.tokenize(inputs))

    def logits(self, inputs: Iterable[Any]) -> Floats:
        inputs = as_list(inputs, "predict")
        if self.reads_pairs is not None and any(isinstance(x, tuple | list) != self.reads_pairs for x in inputs):
            form = "pairs of texts, as in [(first, second)]" if self.reads_pairs else "single texts, and not pairs"
            raise DataError(f"This classifier was trained on {form}.")
        return self.check_outputs(inputs)

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        return self.check_finite(super().logits(inputs))

    def score(self, items: Iterable[Any]) -> Floats:
        raise ModelError("A classifier has `predict`, `probabilities` and `logits`. For `score`, load it with a label.")

    @torch.no_grad()
    def new_head(self, label_set: LabelSet) -> None:
        for layer in self.head_layers[:-1]:
            _, states = self._trial([layer])[-1]
            nn.init.eye_(layer.weight).mul_(LINEAR_SPREAD / states.square().mean().sqrt())
            if layer.bias is not None:
                layer.bias.fill_(LINEAR_MEAN)
        super().new_head(label_set)

    def freeze_head(self, output_layer: bool) -> None:
        for layer in self.head_layers if output_layer else self.head_layers[:-1]:
            layer.requires_grad_(False)

    def prepare_for_training(self, adapter: AdapterSettings | None = None, recompute: bool = False) -> AdapterSettings:
        # A fitted head's features are small beside their mean, so dropout would drown them.
        network = self.backbone.network
        in_trunk = set(network.base_model.modules())
        for module in network.modules():
            if isinstance(module, nn.Dropout) and module not in in_trunk:
                module.p = 0.0
        vars(self).pop("head_layers", None)  # An adapter trains copies of them.
        return super().prepare_for_training(adapter, recompute)

    def check_sequences(self, inputs: Sequence[Any]) -> list[Tokens]:
        return super().check_sequences(self.read_inputs(inputs))

    def compatibility_warnings(self) -> list[str]:
        warnings = super().compatibility_warnings()
        if self.backbone.peft_model is not None and not warnings:
            return ["An adapter holds neither the classes nor the pooling, so other libraries need `regraft export`."]
        return warnings

    def _find_column(self, label: str | int | None) -> int | None:
        return None

    def _files_writer(self) -> FilesWriter:
        return self.with_labels(super()._files_writer())

    def _trial(self, layers: Sequence[nn.Linear]) -> list[tuple[nn.Linear, Tensor]]:
        """The calls of these layers for one short sequence. It is not counted among the engine's tokens."""
        engine = self.engine
        counts = engine.tokens, engine.padded_tokens
        with self.inference(), _recording_inputs(layers) as calls:
            self.all_logits(self.encoder.encode(self.check_inputs[:1]))
        engine.tokens, engine.padded_tokens = counts
        return calls


def default_pooling(source: Source, settings: ClassifierSettings, has_few_rows: bool) -> str | None:
    """`mean` for a new head that can have it, on an embedder that pools so, or on a plain encoder with few rows."""
    config = load_config(source, settings)
    if is_classifier(source) or "scorer" in source.manifest or not averaging.has_native_mean(config):
        return None
    pooling = find_description(source)[0].settings.get("pooling")
    return "mean" if pooling == "mean" or (has_few_rows and not pooling) else None


@contextmanager
def _recording_inputs(layers: Sequence[nn.Linear]) -> Iterator[list[tuple[nn.Linear, Tensor]]]:
    calls: list[tuple[nn.Linear, Tensor]] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, args: calls.append((module, args[0]))))
        yield calls
