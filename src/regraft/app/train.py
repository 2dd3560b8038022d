"""`train`: checks all that it can, cheapest first, and only then loads weights and touches the output."""

import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from regraft.app.report.page import write_report
from regraft.backbone.backbone import Placement
from regraft.backbone.source import Source
from regraft.engine.devices import default_precision
from regraft.errors import RunError
from regraft.io.sources import is_named
from regraft.progress import log
from regraft.run_files import RECORD, REPORT
from regraft.settings import merge, read_recipe, split_assignments
from regraft.tables import ludwig
from regraft.tasks import find_task
from regraft.tasks.base import BaseTask, Data, Recipe
from regraft.training.board import board_writer
from regraft.training.loop import SAVE_MEMORY, Loop, count_steps
from regraft.training.parallel.launch import launch
from regraft.training.run import Plan, Run
from regraft.world import World


def make_recipe(path: str | Path | None, values: Mapping[str, Any], assignments: Sequence[str] = ()) -> Recipe:
    written, words = read_recipe(path) if path else {}, dict(split_assignments(assignments))
    task = words.get("task") or values.get("task") or written.get("task") or ludwig.task_of(merge(written, values))
    recipe_type = find_task(task).recipe_type
    typed = recipe_type.read_assignments(assignments)
    # Ludwig's own keys are laid over each other first, and are then translated as one recipe.
    theirs, ours = ludwig.separate(merge(merge(written, values), typed), str(task))
    return recipe_type.parse(merge(ludwig.translate(theirs, ours), ours) | {"task": task})


def train(recipe: Recipe, overwrite: bool) -> dict[str, Any]:
    """Returns the run's result."""
    overwrite = overwrite and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"  # torchrun's restarts resume.
    return launch(partial(_train, recipe, uuid.uuid4().hex if overwrite else None), recipe.parallel, recipe.device)


def _train(recipe: Recipe, overwrite: str | None, world: World) -> dict[str, Any]:
    run = Run(str(recipe.output))
    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(run.claimed()))
        if not all(world.all_gather(run.is_claimed())):
            raise RunError(f"Some processes cannot see {run.folder}. All machines must share the run's folder.")
        try:
            return prepare(recipe, world).train(overwrite)
        except torch.OutOfMemoryError:
            raise RunError(f"Out of device memory for the weights and their optimizer. {SAVE_MEMORY}") from None
        finally:  # Of a run that stopped too, which is when one wants to look.
            if world.is_main and (run.folder / "metrics.jsonl").exists() and not (run.folder / REPORT).exists():
                _report(run)


def _report(run: Run) -> None:
    try:
        write_report([run.folder], run.folder / REPORT)
    except RunError as error:  # The model is safe, and `regraft report` can make the page later.
        log.warning("%s", error)


def prepare(recipe: Recipe, world: World) -> Loop:
    """`recipe` is resolved in place."""
    task_type, settings, run = find_task(recipe.task), recipe.train, Run(str(recipe.output))
    if settings.tensorboard:
        board_writer()
    training, held_out = task_type.read_recipe_data(recipe)
    data = {"data.train": training}
    if held_out is not None:
        data["data.eval"] = held_out
        settings.best_metric = settings.best_metric or task_type.first_metric(held_out)
    sources = task_type.locate_models(recipe)
    _protect(sources, run)
    free = frozenset({"train.precision"} if settings.precision == "auto" else ())
    placement = _place(task_type, recipe, training, world)
    torch.manual_seed(settings.seed)
    model = task_type.start_model(recipe, sources, training, placement)
    task = task_type(recipe, model, training, held_out, placement)
    _protect(task.inputs, run)
    for backbone in model.backbones:
        if backbone.adapted is not None or not backbone.placement.training:
            _check_base(backbone.base)
    fingerprints = {key: part.fingerprint for key, part in (data | sources | task.inputs).items()}
    record = _record(recipe, data)
    rows = {"read": len(training) + training.skipped, "dropped": training.skipped + task.dropped}
    card = {"task": recipe.task, "bases": sorted({s.name for s in sources.values()}), "data": record["data"]["train"]}
    plan = Plan(record, fingerprints | task.code, count_steps(task.size, settings), free, rows, card)
    _check_agreement(plan, world)
    paths = "".join(f"on the {path} path " for path in {b.engine.verdict.path for b in model.backbones})
    place = world.device if world.size == 1 else f"{world.size} {world.device.type} processes"
    log.info("%d examples, %d steps, %son %s.", task.size, plan.steps, paths, place)
    for caveat in task.model.caveats():
        log.warning(caveat)
    return Loop(task, settings, plan, run, world)


def _check_agreement(plan: Plan, world: World) -> None:
    own = plan.fingerprints, plan.recipe["train"]["precision"]
    if any(other != own for other in world.all_gather(own)):
        raise RunError(
            "The processes differ in their data, their weights, or the train.precision that suits their GPU."
        )


def _protect(inputs: Mapping[str, Source], run: Run) -> None:
    for key, source in inputs.items():
        if any(Path(place.name).is_relative_to(run.folder.resolve()) for place in source.lineage):
            raise RunError(f"The {key} {source.name} would be lost with the run in {run.folder}. Pick another output.")


def _check_base(base: Source) -> None:
    """An adapter is of no use without its base, so that must not be something that a run will remove."""
    for folder in (Path(place.name) for place in base.lineage if place.revision is None):
        if (folder.parent.parent / RECORD).exists():
            raise RunError(
                f"An adapter cannot stand on {folder}, as checkpoints are pruned. `regraft export` it first."
            )
        if (folder.parent / RECORD).exists():
            log.warning("This adapter will need %s as it is now: do not extend or overwrite that run.", folder)


def _place(task_type: type[BaseTask], recipe: Recipe, data: Data, world: World) -> Placement:
    settings = recipe.train
    precision = settings.precision = (
        default_precision(world.device) if settings.precision == "auto" else settings.precision
    )
    return Placement(
        world,
        recipe.engine == "padded",
        settings.max_tokens,
        precision,
        training=True,
        new_adapter=recipe.adapter.rank is not None,
        trust_remote_code=recipe.model.trust_remote_code,
        chats=task_type.has_chats(data),
    )


def _record(recipe: Recipe, data: Mapping[str, Data]) -> dict[str, Any]:
    """The recipe as plain values. Data that was a Python object is recorded by its fingerprint."""
    record = recipe.model_dump(mode="json", by_alias=True, exclude={"data": {"train", "eval", "examples"}})
    named: dict[str, Any] = {}
    for key in (key for key in ("train", "eval", "examples") if hasattr(recipe.data, key)):
        given = getattr(recipe.data, key)
        if is_named(given):
            named[key] = [str(item) for item in given] if isinstance(given, list | tuple) else str(given)
        else:
            named[key] = (
                None if given is None else f"<Python object {data.get(f'data.{key}', data['data.train']).fingerprint}>"
            )
    return {"task": recipe.task, **record, "data": named | record["data"]}
