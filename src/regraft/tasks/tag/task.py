"""`task=tag`: find the entities in a text, or give each word a tag."""

import math
from functools import partial
from itertools import chain, groupby
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.core.settings import with_groups
from regraft.core.tokens import Tokens
from regraft.data.shapes.entities import TagDataSettings, read_tagged
from regraft.data.shapes.reader import Examples
from regraft.data.tags import bio_names, parse_tags
from regraft.engine.devices import to_device
from regraft.evaluation.result import Evaluator
from regraft.models.load_plan import Placement
from regraft.models.tagger import Tagger, TaggerSettings
from regraft.tasks.tag.evaluation import evaluate_tagger, warn_of_unknown_labels
from regraft.tasks.tag.windows import fits_words, labelled_windows, tokenized
from regraft.training.loss import LossSettings, UserLoss
from regraft.training.objective import Objective, PreviewItem, Stream, Update, summed_update
from regraft.training.recipe import Recipe
from regraft.training.task import OpenedModel, RunData, Task

MIN_EPOCHS, EPOCH_SCALE = 3, 250  # The epochs are this scale over the square root of the number of windows.
MANY_WINDOWS = 2000  # From so many, training takes the fewest epochs, and a whole model half the learning rate.
MAX_EVALUATIONS = 10
SUBWORD_SHARE = 0.02  # If more of the spans cut a word, the model tags tokens and not words.
HEAD_FACTORS = (20, 4)  # The last layer's learning rate over the backbone's, and over an adapter's.
NARROW_WIDTH = 384  # A backbone of up to this width takes the whole learning rate, and a wider one less.


class TagTask(Task):
    model_type = Tagger
    recipe_type = with_groups(Recipe, model=TaggerSettings, data=TagDataSettings)
    learning_rates = (2e-4, 1e-3)
    loss_name = "cross-entropy"
    best_metric = "f1"

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        return read_tagged(source, settings, split)

    @classmethod
    def inspect_model(cls, model: Tagger, data: RunData) -> None:
        def rows() -> Any:
            return chain.from_iterable(train_set.data for train_set in data.train.values())

        labels = {span.label for row in rows() for span in row.spans}
        if not labels:
            raise DataError("The training data has no entity, so there is nothing to learn.")
        is_plain = all(_has_plain_tags(train_set.data) for train_set in data.train.values())
        names = sorted(labels) if is_plain else bio_names(labels)
        # A model that has all these labels keeps its others, and their order.
        model.set_labels(model.labels if _extends(model, names) else names)
        texts = tokenized(model, (row for row in rows() if row.words is None))
        fits = [fits_words(span, text.words) for row, text in texts for span in row.spans]
        if fits.count(False) > SUBWORD_SHARE * len(fits) and not model.subwords:
            model.subwords = True
            log.info("%d of %d spans cut a word, so the model tags parts of words.", fits.count(False), len(fits))

    @classmethod
    def default_learning_rate(cls, model: Tagger, adapted: bool) -> float:
        return float(f"{cls.learning_rates[adapted] * min(1, NARROW_WIDTH / model.engine.width):.1e}")

    @classmethod
    def open_model(cls, recipe: Any, data: RunData, placement: Placement) -> OpenedModel:
        opened = super().open_model(recipe, data, placement)
        model: Any = opened.model
        lengths = [[len(text.ids) for _, text in tokenized(model, rows)] for rows, _, _ in data.train.values()]
        if not recipe.model.max_length:
            model.fit_window(max(chain(*lengths)))
        sizes = [
            train_set.weight * sum(len(model.encoder.windows(range(length))) for length in set_lengths)
            for train_set, set_lengths in zip(data.train.values(), lengths, strict=True)
        ]
        total = max(1, sum(sizes))
        train = recipe.train.with_defaults({"batch_size": 8 if total < 1000 else 16})
        steps = max(1, sum(math.ceil(size / train.batch_size) for size in sizes))  # In an epoch.
        if not train.max_steps:
            epochs = MIN_EPOCHS if total >= MANY_WINDOWS else math.ceil(EPOCH_SCALE / math.sqrt(total))
            train = train.with_defaults({"epochs": epochs})
        resolved = {"model": model.settings, "train.batch_size": train.batch_size, "train.epochs": train.epochs}
        if total >= MANY_WINDOWS and train.learning_rate is None and model.backbone.peft_model is None:
            resolved["train.learning_rate"] = cls.default_learning_rate(model, adapted=False) / 2
        if data.held_out and not train.eval_every and train.epochs > MAX_EVALUATIONS and not train.max_steps:
            resolved["train.eval_every"] = steps * math.ceil(train.epochs / MAX_EVALUATIONS)
        return opened._replace(resolved=opened.resolved | resolved)

    def stream(self, data: Examples, loss: LossSettings) -> Stream:
        windows, empty_rows = labelled_windows(self.model, data)
        self.dropped += empty_rows
        head_rate = self.recipe.train.learning_rate * HEAD_FACTORS[self.recipe.adapter.rank is not None]
        return Stream(windows, TagObjective(self.model, self.user_loss(loss, ("logits", "labels")), head_rate))

    def evaluator(self, data: Examples, loss: LossSettings) -> Evaluator:
        warn_of_unknown_labels(self.model, data)
        return partial(evaluate_tagger, data=data)


def _has_plain_tags(data: Examples) -> bool:
    """Whether each word has a tag of its own, as for parts of speech."""
    meanings = parse_tags({tag for row in data for tag in row.tags or ()})
    return bool(meanings) and all(name == tag.label for name, tag in meanings.items())


def _extends(model: Tagger, names: list[str]) -> bool:
    """Whether a trained model has all these names, and others only in the same scheme."""
    is_same_scheme = set(model.labels) <= set(bio_names(model.scheme.labels)) or model.scheme.is_plain
    return model.trained and is_same_scheme and set(names) <= set(model.labels)


class TagObjective(Objective):
    def __init__(self, model: Tagger, function: UserLoss | None, head_rate: float) -> None:
        self.model, self.function, layers = model, function, model.label_layers
        self.learning_rates = {f"{name}.": head_rate for name, module in model.named_modules() if module in layers}

    def preview(self, example: Tokens) -> list[PreviewItem]:
        tokenizer, labelled = self.model.backbone.tokenizer, zip(example.reads, example.labels, strict=True)
        runs = [
            (tokenizer.decode([example.ids[position] for position, _ in run]), self.model.labels[label])
            for label, run in groupby(labelled, lambda pair: pair[1])
        ]
        return [("text", Tokens(example.ids), tokenizer), ("tags", runs, None)]

    def updates(self, batch: list[Tokens], step: int) -> list[Update]:
        tokens = sum(len(window.labels) for window in batch)
        return [summed_update(self.model.engine, batch, [[window] for window in batch], self._sums, tokens)]

    def _sums(self, windows: list[Tokens]) -> dict[str, Tensor]:
        logits = self.model(windows)
        labels = to_device([label for window in windows for label in window.labels], logits.device)
        if self.function:
            arguments = {"logits": logits.clone(), "labels": labels}
            losses = self.function.call_checked([len(labels)], "a loss for each token", **arguments)
        else:
            losses = cross_entropy(logits, labels, reduction="none")
        return {"loss": losses.sum(), "token_accuracy": (logits.argmax(1) == labels).sum()}
