"""Evaluates a policy: by its loss on given completions, and by the rewards of its own samples."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from regraft.core.progress import track
from regraft.core.tokens import Dialogue
from regraft.data.chats import without_template_inputs
from regraft.data.shapes.prompts import sampling_prompt
from regraft.data.shapes.reader import Examples
from regraft.data.store import chunks
from regraft.evaluation import plots as pictures
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, divide, means
from regraft.generation.policy import Policy, prompt_seeds
from regraft.rollouts.agent import Agent
from regraft.rollouts.rewards import Rewards, Scores, by_source
from regraft.rollouts.trajectories import Trajectory, trajectory_metrics

ROWS_AT_ONCE = 256
LONE_FUNCTION_PASSES_AT = 0.5  # It may give a little for the format of a wrong answer.


def evaluate_loss(model: Policy, data: Examples) -> Evaluation:
    """The mean over the tokens of all completions."""
    sums, tokens = np.zeros((2, len(data)))
    with model.inference(), track("Evaluating", len(data)) as advance:
        for rows in chunks(enumerate(data), 64):
            encoded = {i: model.dialogues.answer(r.prompt, r.completion) for i, r in rows if r.completion is not None}
            if sequences := model.count_truncated([sequence for own in encoded.values() for sequence in own]):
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

    A prompt's figure is the mean over its `samples`. Where their number is given, it also has pass rates.
    """
    count, prompts, shown, columns = samples or 1, list[Dialogue](), list[dict[str, Any]](), dict[str, Scores]()
    seeds = prompt_seeds((question for question in map(sampling_prompt, data) for _ in range(count)), seed)
    with track("Sampling", len(data)) as advance:
        for chunk in chunks(enumerate(data), max(ROWS_AT_ONCE // count, 1)):
            start, repeated = chunk[0][0], [row for row in chunk for _ in range(count)]
            made = agent.sample(repeated, seeds[start * count :][: len(repeated)])
            numbers, notes = rewards.score(made)
            found: dict[str, Any] = numbers | trajectory_metrics(made) | ({"kl": kl(made)} if kl else {})
            if samples is not None:
                means_by_prompt = {name: list(map(mean_of, chunks(values, samples))) for name, values in found.items()}
                found = means_by_prompt | _pass_rates(numbers, rewards, samples)
            for name, values in found.items():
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
        lambda i: {"prompt": without_template_inputs(prompts[i])},
        lambda i: shown[i] | {name: values[i] for name, values in columns.items()},
        [reward and -reward for reward in columns["reward"]],
        [pictures.histogram("Held-out rewards", "reward", columns["reward"])],
    )


def _pass_rates(scores: dict[str, Scores], rewards: Rewards, samples: int) -> dict[str, Scores]:
    """`pass@1/NAME` and `pass@K/NAME` for each prompt. A mix has none, since any one part could lift it above 0."""
    rates: dict[str, Scores] = {}
    is_alone = len(rewards.names) == 1
    for name in rewards.names:
        least = LONE_FUNCTION_PASSES_AT if is_alone and name not in rewards.models else 0
        groups = list(chunks(scores[f"reward/{name}"], samples))
        passes = [[score is not None and score > 0 and score >= least for score in group] for group in groups]
        # Among several rewards, one that scores none of a prompt's samples is not for that prompt.
        applies = [is_alone or any(score is not None for score in group) for group in groups]
        for k, rate in ((samples, max), (1, fmean)):
            values = [float(rate(passed)) if counts else None for passed, counts in zip(passes, applies, strict=True)]
            rates |= {f"pass@{k}": values} if is_alone else {}
            rates[f"pass@{k}/{name}"] = values
    return rates


def mean_of(values: Iterable[float | None]) -> float | None:
    """Of those that are given."""
    given = [value for value in values if value is not None]
    return sum(given) / len(given) if given else None
