"""`task=reward`: of two answers to one prompt, the preferred one gets the higher score."""

from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from regraft.backbone.backbone import Placement
from regraft.backbone.settings import ScorerSettings
from regraft.backbone.source import Source
from regraft.engine.devices import put
from regraft.io.settings import ChatDataSettings, ChatReadingSettings
from regraft.io.shapes import Examples, Shape, read_examples
from regraft.io.store import chunks
from regraft.preference.pairs import Pair, encode_preferences, portray, preview_pair
from regraft.preference.reward_model import RewardModel
from regraft.preference.shapes import Preference, Whole, preferences, whole_dialogues
from regraft.progress import track
from regraft.retrieval.listwise import bradley_terry
from regraft.settings import Settings
from regraft.tasks.base import BaseTask, DataOptions, LoadOptions, Recipe, Shown
from regraft.training.task import Metrics, Update


class RewardLoss(Settings):
    center: NonNegativeFloat = Field(0.0, description="Weight of a pull towards scores that average zero; try 0.01.")


class RewardRecipe(Recipe):
    model: ScorerSettings
    data: ChatDataSettings
    loss: RewardLoss = RewardLoss()


class RewardLoadOptions(LoadOptions):
    model: ScorerSettings


class RewardOptions(DataOptions):
    model: ScorerSettings
    data: ChatReadingSettings = ChatReadingSettings()


class RewardTask(BaseTask):
    model_type = RewardModel
    recipe_type = RewardRecipe
    load_options = RewardLoadOptions
    eval_options = predict_options = RewardOptions
    learning_rates = (1e-5, 2e-4)
    default_dropout = 0.0

    model: RewardModel
    recipe: RewardRecipe

    @classmethod
    def read(cls, source: Any, settings: ChatReadingSettings, split: str) -> Examples:
        return read_examples(source, [preferences(settings.chat)], settings, split)

    @classmethod
    def adopt(cls, options: Any, source: Source) -> None:
        """A model that was trained on chats is given plain prompts as user turns, unless told otherwise."""
        if (
            source.manifest.get("reads_chats")
            and hasattr(options, "data")
            and "chat" not in options.data.model_fields_set
        ):
            options.data.chat = True

    @classmethod
    def has_chats(cls, data: Examples) -> bool:
        return not isinstance(data.rows[0].chosen, str)

    @classmethod
    def first_metric(cls, data: Examples) -> str:
        return "accuracy"

    @classmethod
    def measure(cls, model: RewardModel, data: Examples, options: RewardOptions) -> Metrics:
        pairs = cls._encode(model, data)
        margins, longer = [], []
        with track("Evaluating", len(pairs)) as advance:
            for chunk in chunks(pairs, 64):
                sequences = model.counted([side for pair in chunk for side in pair.sides])
                scores = model.score_tokens(sequences)
                margins += (scores[::2] - scores[1::2]).tolist()
                longer += [pair.chosen_is_longer for pair in chunk]
                advance(len(chunk), "")
        metrics = {
            "accuracy": np.mean(np.array(margins) > 0),
            "margin": np.mean(margins),
            "longer_wins": np.mean(longer),
        }
        dropped = {"dropped": len(data) - len(pairs)} if len(pairs) < len(data) else {}
        figures = {**{name: float(value) for name, value in metrics.items()}, "count": len(pairs), **dropped}
        return portray(figures, margins, pairs, model.backbone.tokenizer)

    @classmethod
    def predict_shapes(cls, options: RewardOptions) -> tuple[Shape, ...]:
        return whole_dialogues(options.data.chat)

    @classmethod
    def predict_columns(cls, options: Any) -> list[str]:
        return ["score"]

    @classmethod
    def predict(cls, model: RewardModel, examples: list[Whole], options: RewardOptions) -> list[list[Any]]:
        return [model.score([example.dialogue for example in examples]).tolist()]

    def __init__(
        self, recipe: RewardRecipe, model: RewardModel, data: Examples, held_out: Any, placement: Placement
    ) -> None:
        super().__init__(recipe, model, self._encode(model, data), held_out, placement)
        self.dropped = len(data) - self.size

    def preview(self) -> list[Shown]:
        return preview_pair(self.data[0], self.model.backbone.tokenizer)

    def updates(self, examples: list[int], step: int) -> list[Update]:
        pairs: list[Pair] = [self.data[i] for i in examples]
        return [self.summed(pairs, [pair.sides for pair in pairs], self._loss)]

    def _loss(self, pairs: list[Pair]) -> dict[str, Tensor]:
        chosen, rejected = self.model(self.model.counted([side for pair in pairs for side in pair.sides])).view(-1, 2).T
        margins = put([pair.margin for pair in pairs], chosen.device)
        loss = bradley_terry(chosen, rejected, margins, self.recipe.loss.center)
        return {"loss": loss, "accuracy": (chosen > rejected).sum(), "margin": (chosen - rejected).sum()}

    @staticmethod
    def _encode(model: RewardModel, data: Examples) -> Any:
        def encode(rows: list[Preference]) -> Any:
            return model.dialogues.encode_pairs([row.sides for row in rows])

        return encode_preferences(data, encode)
