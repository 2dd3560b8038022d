"""`eval` and `predict` for reward models."""

from typing import Any

from regraft.data.settings import ChatReadingSettings
from regraft.data.shapes.preferences import dialogue_shapes, preference_shape
from regraft.data.shapes.reader import Reader, read_examples
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.inference.kind import ColumnPredictor, Kind, Predictor
from regraft.models.loading.processor import with_media_of
from regraft.models.loading.source import Source
from regraft.models.options import DataOptions
from regraft.models.reward_model import RewardModel
from regraft.tasks.reward.evaluation import evaluate_reward_model, reward_pairs


class RewardOptions(DataOptions):
    data: ChatReadingSettings = ChatReadingSettings()

    def reads_chats(self, saved: Source) -> bool:
        """Whether plain prompts become user turns: as `data.chat` says, or else if the model was trained on chats."""
        return self.data.chat if self.data.is_given("chat") else bool(saved.manifest.get("reads_chats"))


def _evaluator(source: Any, options: RewardOptions, saved: Source) -> tuple[Evaluator, int]:
    data = read_examples(
        source, [preference_shape(options.reads_chats(saved))], with_media_of(saved, options.data), "test"
    )

    def evaluate(model: RewardModel) -> Evaluation:
        return evaluate_reward_model(model, data, reward_pairs(model, data, options.data.bad_rows))

    return evaluate, data.skipped


def _predictor(options: RewardOptions, saved: Source) -> Predictor:
    def predict(model: RewardModel, rows: list[Any]) -> list[list[Any]]:
        return [model.score([row.dialogue for row in rows]).tolist()]

    reader = Reader(dialogue_shapes(options.reads_chats(saved)), with_media_of(saved, options.data))
    return ColumnPredictor(reader, ["score"], predict, check=lambda model, row: model.dialogues.encode([row.dialogue]))


REWARD_MODEL = Kind(RewardModel, _evaluator, _predictor, RewardOptions, RewardOptions)
