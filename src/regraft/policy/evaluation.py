"""Evaluates a policy: by its loss on given completions, and by the rewards of its own samples."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from regraft.chats import bare
from regraft.evaluation import pictures
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, divide, means
from regraft.io.shapes import Examples
from regraft.io.store import chunks
from regraft.policy.agent import Agent
from regraft.policy.model import Policy, own_seeds
from regraft.policy.rewards import Rewards, Scores, by_source
from regraft.policy.shapes import question_of
from regraft.policy.trajectories import Trajectory, measures
from regraft.progress import track
from regraft.tokens import Dialogue

ROWS_AT_ONCE = 256


def evaluate_loss(model: Policy, data: Examples) -> Evaluation:
    """The mean over the tokens of all completions."""
    sums, tokens = np.zeros((2, len(data)))
    with model.inference(), track("Evaluating", len(data)) as advance:
        for rows in chunks(enumerate(data), 64):
            encoded = {i: model.dialogues.answer(r.prompt, r.completion) for i, r in rows if r.completion is not None}
            if sequences := model.counted([sequence for own in encoded.values() for sequence in own]):
                owners = [i for i, own in encoded.items() for _ in own]
                np.add.at(sums, owners, (-model(sequences).sum(1)).tolist())
                np.add.at(tokens, owners, [len(sequence.labels) for sequence in sequences])
            advance(len(rows), "")
    losses = [float(total / count) if count else None for total, count in zip(sums, tokens, strict=True)]

    def measure(counts: Counts) -> dict[str, Values]:
        loss = divide(counts @ sums, counts @ tokens)
        return {"loss": loss, "perplexity": np.exp(loss.clip(max=700))}

    return Evaluation(
        len(data),
        measure,
        lambda i: {"prompt": data[i].prompt, "completion": data[i].completion},
        lambda i: {"loss": losses[i], "tokens": int(tokens[i])},
        losses,
        [pictures.histogram("Held-out rows by their loss", "mean loss for a token", losses)],
    )


def evaluate_samples(
    model: Policy,
    data: Examples,
    agent: Agent,
    rewards: Rewards,
    seed: int,
    samples: int | None = None,
    kl: Callable[[list[Trajectory]], Sequence[float]] | None = None,
) -> Evaluation:
    """From the same seeds each time, so that two evaluations differ only by the model.

    A prompt's figure is the mean over its `samples`. Where their number is given, it also has `pass@1` and `pass@K`.
    """
    count, prompts, shown, columns = samples or 1, list[Dialogue](), list[dict[str, Any]](), dict[str, Scores]()
    seeds = own_seeds((question for question in map(question_of, data) for _ in range(count)), seed)
    with track("Sampling", len(data)) as advance:
        for chunk in chunks(enumerate(data), max(ROWS_AT_ONCE // count, 1)):
            start, repeated = chunk[0][0], [row for row in chunk for _ in range(count)]
            made = agent.sample(repeated, seeds[start * count :][: len(repeated)])
            numbers, notes = rewards.score(made)
            found: dict[str, Any] = numbers | measures(made) | ({"kl": kl(made)} if kl else {})
            for name, values in _by_prompt(found, samples).items():
                columns.setdefault(name, [None] * len(data))[start : start + len(chunk)] = values
            for place in range(0, len(made), count):
                texts = [own.completion for own in made[place : place + count]]
                prompts.append(made[place].prompt)
                shown.append({"sample": texts[0], **{name: values[place] for name, values in notes.items()}})
                shown[-1] |= {"samples": texts} if count > 1 else {}
            advance(len(chunk), "")
    judged = {name: values for name, values in columns.items() if name.startswith(("reward", "pass@"))}
    return Evaluation(
        len(data),
        means(columns | by_source(judged, [row.columns.get("data_source") for row in data])),
        lambda i: {"prompt": bare(prompts[i])},
        lambda i: shown[i] | {name: values[i] for name, values in columns.items()},
        [reward and -reward for reward in columns["reward"]],
        [pictures.histogram("Held-out rewards", "reward", columns["reward"])],
    )


def _by_prompt(columns: dict[str, Scores], samples: int | None) -> dict[str, Scores]:
    if samples is None:
        return columns
    groups = {name: list(chunks(values, samples)) for name, values in columns.items()}
    passes = [[(reward or 0) > 0 for reward in group] for group in groups["reward"]]
    found = {name: list(map(mean_of, own)) for name, own in groups.items()}
    return found | {f"pass@{samples}": [float(any(own)) for own in passes], "pass@1": list(map(mean_of, passes))}


def mean_of(values: Iterable[float | None]) -> float | None:
    """Of those that are given."""
    given = [value for value in values if value is not None]
    return sum(given) / len(given) if given else None
