"""Evaluates a policy: by its loss on given completions, and by the rewards of its own samples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from regraft.evaluation import pictures
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, divide, means
from regraft.io.shapes import Examples
from regraft.io.store import chunks
from regraft.policy.model import Completion, Decoding, Policy, own_seeds
from regraft.policy.rewards import Rewards, Scores, attempts_of
from regraft.policy.shapes import question_of
from regraft.progress import track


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
    rewards: Rewards,
    decoding: Decoding,
    seed: int,
    kl: Callable[[list[Completion]], Sequence[float]] | None = None,
) -> Evaluation:
    """One sample of each prompt, from the same seeds each time, so that two evaluations differ only by the model."""
    seeds, texts, columns = own_seeds(map(question_of, data), seed), [], dict[str, Scores]()
    with track("Sampling", len(data)) as advance:
        for chunk in chunks(enumerate(data), 256):
            made = model.complete([question_of(row) for _, row in chunk], decoding, [seeds[i] for i, _ in chunk])
            found: dict[str, Any] = rewards.score(attempts_of(chunk, made))
            found |= {"length": [len(own.sample.ids) for own in made], "ended": [own.sample.ended for own in made]}
            for name, values in (found | ({"kl": kl(made)} if kl else {})).items():
                columns.setdefault(name, []).extend(values)
            texts += [completion.text for completion in made]
            advance(len(chunk), "")
    return Evaluation(
        len(data),
        means(columns),
        lambda i: {"prompt": question_of(data[i])},
        lambda i: {"sample": texts[i], **{name: values[i] for name, values in columns.items()}},
        [reward and -reward for reward in columns["reward"]],
        [pictures.histogram("Held-out rewards", "reward", columns["reward"])],
    )
