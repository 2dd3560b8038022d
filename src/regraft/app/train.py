"""`train`: checks all that it can, cheapest first, and only then loads weights and touches the output."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from regraft.app.registry import find_task
from regraft.app.running import new_command, train_in
from regraft.backbone.backbone import Placement
from regraft.engine.devices import default_precision
from regraft.evaluation.result import under
from regraft.io.sources import is_named
from regraft.progress import log
from regraft.settings import flatten, merge, read_recipe, split_assignments
from regraft.tables import ludwig
from regraft.tasks.recipe import Recipe
from regraft.tasks.task import RunData
from regraft.training.board import board_writer
from regraft.training.loop import Loop
from regraft.training.parallel.launch import launch
from regraft.training.run import Plan, Run
from regraft.training.step import Stepper
from regraft.world import World


def make_recipe(path: str | Path | None, values: Mapping[str, Any], assignments: Sequence[str] = ()) -> Recipe:
    written, words = read_recipe(path) if path else {}, dict(split_assignments(assignments))
    name = words.get("task") or values.get("task") or written.get("task") or ludwig.task_of(merge(written, values))
    task = find_task(name)
    typed = task.recipe_type.read_assignments(assignments)
    # Ludwig's own keys are laid over each other first, and are then translated as one recipe.
    theirs, ours = ludwig.separate(merge(merge(written, values), typed), str(name))
    recipe = task.recipe_type.parse(merge(ludwig.translate(theirs, ours), ours) | {"task": name})
    given = flatten(recipe.model_dump(exclude={"data"}))
    defaults = {"output": f"runs/{name}", **task.defaults}
    return recipe.updated({key: value for key, value in defaults.items() if given[key] is None})


def train(recipe: Recipe, overwrite: bool) -> dict[str, Any]:
    """Returns the run's result."""
    work = partial(train_in, Run(str(recipe.output)), partial(prepare, recipe), new_command(overwrite))
    return launch(work, recipe.parallel, recipe.device)


def prepare(asked: Recipe, world: World) -> Loop:
    task_type, run = find_task(asked.task), Run(str(asked.output))
    if asked.train.tensorboard:
        board_writer()
    data = task_type.read_data(asked)
    found = {"train.keep": asked.train.step_to_keep(bool(data.held_out))} | data.found
    for name, held_out in list(data.held_out.items())[:1]:
        found["train.best_metric"] = asked.train.best_metric or under(name, task_type.main_metric(held_out))
    automatic = asked.train.precision == "auto"
    found["train.precision"] = default_precision(world.device) if automatic else asked.train.precision
    torch.manual_seed(asked.train.seed)
    model, sources, of_model = task_type.open_model(asked, data, _placement(asked, found["train.precision"], world))
    recipe = asked.updated(found | of_model)  # The one resolved recipe. Whatever follows only reads it.

    task = task_type(model, recipe)
    streams = {name: task.stream(own.data, own.loss)._replace(weight=own.weight) for name, own in data.train.items()}
    first = next(iter(data.train.values()))
    evaluators = {name: task.evaluator(own, data.train.get(name, first).loss) for name, own in data.held_out.items()}
    stepper = Stepper(model, streams, recipe.train)

    run.protect(sources | task.sources, model)
    parts = {f"data.train.{name}".rstrip("."): own.data for name, own in data.train.items()}
    skipped = sum(part.skipped for part in parts.values())
    rows = {"read": sum(map(len, parts.values())) + skipped, "dropped": skipped + task.dropped}
    parts |= {f"data.eval.{name}".rstrip("."): own for name, own in data.held_out.items()}
    fingerprints = {key: part.fingerprint for key, part in (parts | sources | task.sources).items()} | task.code
    record = _record(recipe, data)
    card = {"task": recipe.task, "bases": sorted({s.name for s in sources.values()}), "data": record["data"]["train"]}
    plan = Plan(record, fingerprints, stepper.mixture.steps, frozenset(["train.precision"] * automatic), rows, card)
    for caveat in model.caveats():
        log.warning(caveat)
    return Loop(stepper, evaluators, plan, run)


def _placement(recipe: Recipe, precision: str, world: World) -> Placement:
    padded, adapted, trust = recipe.engine == "padded", recipe.adapter.rank is not None, recipe.model.trust_remote_code
    return Placement(world, padded, recipe.train.max_tokens, precision, True, adapted, trust_remote_code=trust)


def _record(recipe: Recipe, data: RunData) -> dict[str, Any]:
    """The recipe as plain values. Data that was a Python object is recorded by its fingerprint."""
    record = recipe.model_dump(mode="json", by_alias=True, exclude={"data": {"train", "eval", "examples"}})
    named: dict[str, Any] = {}
    for key in (key for key in ("train", "eval", "examples") if hasattr(recipe.data, key)):
        given, read = getattr(recipe.data, key), data.held_out.get("") if key == "eval" else data.train[""].data
        if is_named(given):
            named[key] = [str(item) for item in given] if isinstance(given, list | tuple) else str(given)
        else:
            named[key] = None if given is None or read is None else f"<Python object {read.fingerprint}>"
    return {"task": recipe.task, **record, "data": named | record["data"]}
