"""Entity F1 and step time of `task=tag`, beside transformers' recipe for token classification.

The peer is its `Trainer` with a label on each word's first token. It runs with the defaults of `run_ner.py`, and again
with our batch size, epochs and learning rate, which is the run whose steps compare with ours.
"""

import argparse
import math
import re
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import transformers
from seqeval.metrics.sequence_labeling import get_entities

import regraft
from regraft.core.settings import read_recipe
from regraft.data.shapes.entities import TaggedText, TagReadingSettings, read_tagged

from harness import MINILM, read_rows, shuffled_rows

RUN_NER = {"batch_size": 8, "epochs": 3, "learning_rate": 5e-5}
SIDES = ["regraft", "trainer", "run_ner"]
Spans = set[tuple[int, int, str]]


def words_of(row: TaggedText) -> list[Any]:
    return list(row.words or (match.span() for match in re.finditer(r"\w+|\S", row.text)))


def tags_of(row: TaggedText) -> list[str]:
    words = words_of(row)
    tags = ["O"] * len(words)
    for start, end, label in row.spans:
        for place, index in enumerate(i for i, word in enumerate(words) if word[0] < end and start < word[1]):
            tags[index] = f"{'I' if place else 'B'}-{label}"
    return tags


def f1(rows: list[TaggedText], predicted: list[Spans]) -> float:
    right = sum(len(spans & set(row.spans)) for row, spans in zip(rows, predicted, strict=True))
    return 2 * right / (sum(map(len, predicted)) + sum(len(row.spans) for row in rows))


def peer(
    name: str, train: list[TaggedText], test: list[TaggedText], settings: dict[str, Any], seed: int, scratch: Path
) -> tuple[float, float]:
    """Its F1, and its seconds for a step."""
    names = ["O", *sorted({tag for row in train for tag in tags_of(row)} - {"O"})]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)

    def encode(row: TaggedText) -> tuple[dict[str, Any], dict[int, int]]:
        """Its inputs, and the position of each word's first token."""
        words = [row.text[start:end] for start, end in words_of(row)]
        inputs, tags = tokenizer(words, is_split_into_words=True, truncation=True), tags_of(row)
        firsts = {word: inputs.word_ids().index(word) for word in inputs.word_ids() if word is not None}
        labels = {position: names.index(tags[word]) for word, position in firsts.items() if tags[word] in names}
        return {**inputs, "labels": [labels.get(i, -100) for i in range(len(inputs["input_ids"]))]}, firsts

    transformers.set_seed(seed)
    arguments = transformers.TrainingArguments(
        str(scratch / "peer"),
        per_device_train_batch_size=settings["batch_size"],
        num_train_epochs=settings["epochs"],
        learning_rate=settings["learning_rate"],
        max_steps=settings.get("max_steps") or -1,
        seed=seed,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=len(names)),
        arguments,
        transformers.DataCollatorForTokenClassification(tokenizer),
        [encode(row)[0] for row in train],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trained = trainer.train()
    seconds = trained.metrics["train_runtime"] / trained.global_step
    if settings.get("max_steps"):
        return math.nan, seconds
    inputs, firsts = zip(*map(encode, test), strict=True)
    predicted = []
    for row, positions, best in zip(test, firsts, trainer.predict(inputs).predictions.argmax(2), strict=True):
        words = words_of(row)
        tags = [names[best[positions[word]]] if word in positions else "O" for word in range(len(words))]
        predicted.append({(words[first][0], words[last][1], label) for label, first, last in get_entities(tags)})
    return f1(test, predicted), seconds


def ours(
    name: str, rows: list[Any], test: list[TaggedText], settings: dict[str, Any], scratch: Path
) -> tuple[float, float]:
    """Its F1, and its seconds for a step."""
    run = scratch / "run"
    model = regraft.train(task="tag", model=name, data={"train": rows}, train=settings, output=run, device="cpu")
    seconds = fmean(line["seconds"] for line in read_rows(run / "metrics.jsonl"))
    if settings["max_steps"]:
        return math.nan, seconds
    predicted = [{(e["start"], e["end"], e["label"]) for e in entities} for entities in model.find_entities(test)]
    return f1(test, predicted), seconds


def compare(rows: list[Any], test_rows: list[Any], seed: int, scratch: Path, arguments: Any) -> dict[str, Any]:
    """Each side's F1 and seconds for a step."""
    train, test = (list(read_tagged(part, TagReadingSettings(), "train")) for part in (rows, test_rows))
    name, steps, results = arguments.model, {"max_steps": arguments.timed_steps}, {}
    if {"regraft", "trainer"} & set(arguments.sides):
        results["regraft"] = ours(name, rows, test, {"seed": seed, **steps}, scratch)
    if "trainer" in arguments.sides:
        settings = read_recipe(scratch / "run/recipe.yaml")["train"]
        results["Trainer, our settings"] = peer(name, train, test, settings, seed, scratch)
    if "run_ner" in arguments.sides:
        results["run_ner.py's defaults"] = peer(name, train, test, RUN_NER | steps, seed, scratch)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--sets", nargs="+", default=["wnut17", "restaurants8k"])
    parser.add_argument("--rows", nargs="+", type=int, default=[100, 0], help="How many to train on; 0 for all.")
    parser.add_argument("--test-rows", type=int, help="Default: all.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="`trainer` runs regraft too.")
    parser.add_argument("--timed-steps", type=int, help="Only time so many steps, and give no F1.")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print("| Data | Rows | Side | F1 | Its deviation | Seconds a step |\n|---|---|---|---|---|---|")
    for name in arguments.sets:
        test_rows = read_rows(arguments.data / name / "test.jsonl", arguments.test_rows)
        for count in arguments.rows:
            rows, results = shuffled_rows(arguments.data / name / "train.jsonl", count or None), []
            for seed in range(arguments.seeds):
                with tempfile.TemporaryDirectory() as scratch:
                    results.append(compare(rows, test_rows, seed, Path(scratch), arguments))
            for side in results[0]:
                scores, seconds = zip(*(result[side] for result in results), strict=True)
                figures = fmean(scores), np.std(scores, ddof=int(len(scores) > 1)), fmean(seconds)
                print(f"| {name} | {len(rows)} | {side} |", *(f"{figure:.3f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
