"""`train --dry-run`: every check of a run, and its first example as the model will see it. Nothing is written."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from regraft.app.train import prepare
from regraft.backbone.model import without_notices_of_cuts
from regraft.progress import printable
from regraft.tasks.recipe import Recipe
from regraft.tokens import Tokens
from regraft.training.parallel.launch import launch
from regraft.training.run import Run
from regraft.world import World

OPEN, CLOSE = "⟦", "⟧"


def dry_run(recipe: Recipe, overwrite: bool) -> str:
    Run(str(recipe.output)).check_ownership()
    return printable(launch(lambda world: "\n".join(_lines(recipe, overwrite, world)), recipe.parallel, recipe.device))


def _lines(recipe: Recipe, overwrite: bool, world: World) -> Iterator[str]:
    loop = without_notices_of_cuts(prepare, recipe, world, overwrite)
    if overwrite or not loop.run.compare(loop.plan):
        loop.run.check_files(loop.plan, overwrite)
    loop.stepper.try_out()
    streams = loop.stepper.streams
    examples = sum(len(stream.data) for stream in streams.values())
    yield f"The recipe and the data are in order: {examples:,} examples, {loop.plan.steps:,} steps."
    yield from loop.plan.ledger
    for name, (data, objective, _) in streams.items():
        which = f"the first of the {len(data):,} examples of {name}" if name else "the first example"
        yield f"This is {which}. The loss is taken on what is in {OPEN}{CLOSE}, or else on the whole."
        for label, shown, tokenizer in objective.preview(data[0]):
            if isinstance(shown, Tokens):
                count = f"{len(shown) + bool(shown.labels)} tokens" + ", cut" * shown.cut
                yield f"\n{label} ({count}):\n{_marked(shown, tokenizer)}"
            else:
                yield f"{label}: {shown!r}"


def _marked(sequence: Tokens, tokenizer: Any) -> str:
    ids = (*sequence.ids, *sequence.labels[-1:])
    trained = {position + 1 for position in sequence.reads} or set(range(sequence.start or len(ids), len(ids)))
    text, done = "", 0
    for marked, positions in groupby(range(len(ids)), trained.__contains__):
        whole = tokenizer.decode(ids[: max(positions) + 1], clean_up_tokenization_spaces=False)
        text, done = text + (f"{OPEN}{whole[done:]}{CLOSE}" if marked else whole[done:]), len(whole)
    return text
