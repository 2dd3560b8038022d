"""Evaluates a reward model on preference pairs."""

from regraft.core.tokens import Dialogue, Tokens
from regraft.data.shapes.preferences import Preference
from regraft.data.shapes.reader import Examples
from regraft.data.store import Store, tracked_chunks
from regraft.evaluation.result import Evaluation
from regraft.models.reward_model import RewardModel
from regraft.tasks.dialogue.pairs import Pair, encode_preferences, evaluate_pairs


def reward_pairs(model: RewardModel, data: Examples, bad_rows: str) -> Store[Pair]:
    def encode(rows: list[Preference]) -> list[list[list[Tokens]]]:
        return [[[chosen], [rejected]] for chosen, rejected in model.dialogues.encode_pairs([r.sides for r in rows])]

    return encode_preferences(data, encode, bad_rows)


def evaluate_reward_model(model: RewardModel, data: Examples, pairs: Store[Pair]) -> Evaluation:
    results = {}
    for chunk in tracked_chunks("Evaluating", pairs, len(pairs), 64):
        scores = model.score_tokens(model.count_truncated([side for pair in chunk for side in pair.sequences]))
        for pair, margin in zip(chunk, (scores[::2] - scores[1::2]).tolist(), strict=True):
            longer = _characters(data[pair.row].chosen) > _characters(data[pair.row].rejected)
            results[pair.row] = {"accuracy": int(margin > 0), "margin": margin, "longer_wins": int(longer)}
    return evaluate_pairs(data, results)


def _characters(answer: Dialogue) -> int:
    return len(answer) if isinstance(answer, str) else sum(len(message["content"]) for message in answer)
