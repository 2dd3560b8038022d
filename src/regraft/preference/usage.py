"""`eval` and `predict` for reward models."""

from typing import Any

from regraft.backbone.source import Source
from regraft.evaluation.result import Evaluation
from regraft.io.settings import ChatReadingSettings
from regraft.io.shapes import Examples, Reader, read_examples
from regraft.io.store import Store, chunks
from regraft.preference.pairs import Pair, encode_preferences, evaluate_pairs
from regraft.preference.reward_model import RewardModel
from regraft.preference.shapes import Preference, preferences, whole_dialogues
from regraft.progress import track
from regraft.tasks import DataOptions, Evaluator, Kind, Predictor
from regraft.tasks.routes import Scores
from regraft.tokens import Dialogue, Tokens


class RewardOptions(DataOptions):
    data: ChatReadingSettings = ChatReadingSettings()

    def reads_chats(self, saved: Source) -> bool:
        """A model that was trained on chats is given plain prompts as user turns, unless told otherwise."""
        return self.data.chat if "chat" in self.data.model_fields_set else bool(saved.manifest.get("reads_chats"))


def reward_pairs(model: RewardModel, data: Examples, bad_rows: str) -> Store[Pair]:
    def encode(rows: list[Preference]) -> list[list[list[Tokens]]]:
        return [[[chosen], [rejected]] for chosen, rejected in model.dialogues.encode_pairs([r.sides for r in rows])]

    return encode_preferences(data, encode, bad_rows)


def evaluate_reward_model(model: RewardModel, data: Examples, pairs: Store[Pair]) -> Evaluation:
    results = {}
    with track("Evaluating", len(pairs)) as advance:
        for chunk in chunks(pairs, 64):
            scores = model.score_tokens(model.counted([side for pair in chunk for side in pair.sequences]))
            for pair, margin in zip(chunk, (scores[::2] - scores[1::2]).tolist(), strict=True):
                longer = _characters(data[pair.row].chosen) > _characters(data[pair.row].rejected)
                results[pair.row] = {"accuracy": int(margin > 0), "margin": margin, "longer_wins": int(longer)}
            advance(len(chunk), "")
    return evaluate_pairs(data, results)


def _characters(answer: Dialogue) -> int:
    return len(answer) if isinstance(answer, str) else sum(len(message["content"]) for message in answer)


def _evaluator(source: Any, options: RewardOptions, saved: Source) -> tuple[Evaluator, int]:
    data = read_examples(source, [preferences(options.reads_chats(saved))], options.data, "test")

    def evaluate(model: RewardModel) -> Evaluation:
        return evaluate_reward_model(model, data, reward_pairs(model, data, options.data.bad_rows))

    return evaluate, data.skipped


def _predictor(options: RewardOptions, saved: Source) -> Predictor:
    reader = Reader(whole_dialogues(options.reads_chats(saved)), options.data)
    return Predictor(
        reader,
        ["score"],
        lambda model, rows: [model.score([row.dialogue for row in rows]).tolist()],
        check=lambda model, row: model.dialogues.encode([row.dialogue]),
    )


REWARD_MODEL = Kind(RewardModel, _evaluator, _predictor, Scores, RewardOptions, RewardOptions)
