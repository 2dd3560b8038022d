"""`train`: checks all that it can, cheapest first, and only then loads weights and touches the output."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from regraft.commands.plan import make_plan
from regraft.commands.running import new_command, train_in
from regraft.commands.upgrade import StoredRun, upgrade_run
from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.core.redaction import remember
from regraft.core.settings import flatten, merge, read_recipe, split_assignments, with_secrets
from regraft.core.user_code import wrap_user_errors
from regraft.data.sets import name_set_in_errors
from regraft.engine.devices import default_precision
from regraft.engine.parallel.world import World
from regraft.evaluation.result import AnyEvaluator, metric_key
from regraft.ludwig.recognition import is_ludwig_config, task_name
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.model import Model
from regraft.tasks.registry import TASKS, find_task
from regraft.training.callbacks import Callbacks
from regraft.training.functions import checked_evaluator, checked_stream, mean_loss
from regraft.training.loop import Loop
from regraft.training.objective import Stream
from regraft.training.parallel.launch import launch
from regraft.training.recipe import Recipe
from regraft.training.runs.run import Run
from regraft.training.step import Stepper, seed_all
from regraft.training.task import RunData, Task
from regraft.training.trackers import check_trackers
from regraft.training.weights import freeze


def make_recipe(
    path: str | Path | None,
    values: Mapping[str, Any],
    assignments: Sequence[str] = (),
    last: Mapping[str, Any] | None = None,
) -> Recipe:
    """The file, under the values, under the assignments, under the `last` values."""
    from_file = read_recipe(path) if path else {}
    name = task_name(from_file, values, dict(split_assignments(assignments)))
    task = find_task(name)
    merged = merge(merge(merge(from_file, values), task.recipe_type.read_assignments(assignments)), last or {})
    if is_ludwig_config(merged, str(name)):
        from regraft.ludwig.recipes import translate

        merged = translate(merged)
    recipe = task.recipe_type.parse(with_secrets(merged) | {"task": name})
    given = flatten(recipe.model_dump(exclude={"data", "loss"})) | flatten({"loss": dict(recipe.loss)})
    defaults = {"output": f"runs/{name if name in TASKS else task.__name__.lower()}", **task.defaults}
    return recipe.updated({key: value for key, value in defaults.items() if given[key] is None})


def train(recipe: Recipe, overwrite: bool) -> dict[str, Any]:
    """Returns the run's result."""
    work = partial(
        train_in, Run(str(recipe.output)), partial(prepare, recipe, overwrite=overwrite), new_command(overwrite)
    )
    return launch(work, recipe.parallel, recipe.device)


def prepare(asked: Recipe, world: World, overwrite: bool = False) -> Loop:
    task_type = find_task(asked.task)
    remember(asked.model_dump(exclude={"data"}))  # A worker process has not read the recipe itself.
    run = Run(str(asked.output))
    stored = StoredRun() if overwrite else upgrade_run(run, asked)
    asked = asked.updated(stored.settings)
    check_trackers(asked.train.all_trackers)
    with wrap_user_errors(f"The task {task_type.__name__}") if asked.task not in TASKS else nullcontext():
        seed_all(asked.train.seed)
        data = task_type.read_data(asked, stored.splits)
        recipe, model, sources = _resolve(task_type, asked, data, world)
        freeze(model, recipe.train.freeze)
        task = task_type(model, recipe)
        streams, evaluators = _build(task, data)
    stepper, callbacks = Stepper(model, streams, recipe.train), Callbacks(recipe.callbacks, model)
    run.protect(sources | task.sources)
    model.check_savable(run.model.resolve())
    for caveat in model.compatibility_warnings():
        log.warning(caveat)
    plan = make_plan(task, data, sources, stepper.mixture.steps, callbacks.code)
    plan = stored.apply_to(replace(plan, free=_left_to_device(asked)))
    return Loop(stepper, evaluators, callbacks, plan, run)


def _resolve(
    task_type: type[Task], asked: Recipe, data: RunData, world: World
) -> tuple[Recipe, Model, dict[str, Source]]:
    """The one resolved recipe, which whatever follows only reads; and the model that it starts from."""
    found = {"train.keep": asked.train.step_to_keep(bool(data.held_out))} | data.resolved
    for name, held_out in list(data.held_out.items())[:1]:
        usual = task_type.main_metric(held_out)
        found["train.best_metric"] = asked.train.best_metric or (usual and metric_key(name, usual))
    found["train.precision"] = default_precision(world.device) if _left_to_device(asked) else asked.train.precision
    torch.manual_seed(asked.train.seed)
    placement = _placement(asked, found["train.precision"], world)
    model, sources, of_model = task_type.open_model(asked, data, placement)
    return asked.updated(found | of_model), model, sources


def _build(task: Task, data: RunData) -> tuple[dict[str, Stream], dict[str, AnyEvaluator]]:
    model, is_ours = task.model, task.recipe.task in TASKS
    for backbone in () if is_ours else model.backbones:
        backbone.engine.maps_several_times = True
    streams, evaluators = {}, {}
    for name, (rows, loss, weight) in data.train.items():
        with name_set_in_errors("train", name):
            stream = checked_stream(task.stream(rows, loss), model)
            if loss.function and not task.user_losses:
                raise SettingsError("This task does not ask for a loss.function, so it would have no effect.")
            if loss.options and is_ours and not loss.function:
                raise SettingsError("loss.options has no effect without loss.function.")
        streams[name] = stream._replace(weight=stream.weight * weight)
    for name, rows in data.held_out.items():
        like = name if name in streams else next(iter(streams))
        with name_set_in_errors("eval", name):
            evaluator = task.evaluator(rows, data.train[like].loss)
        if evaluator is None:
            examples = checked_stream(task.stream(rows, data.train[like].loss), model).data
            evaluator = mean_loss(examples, streams[like].objective, task.recipe.train.batch_size)
        evaluators[name] = evaluator if is_ours else checked_evaluator(evaluator)
    return streams, evaluators


def _left_to_device(asked: Recipe) -> frozenset[str]:
    return frozenset(["train.precision"] * (asked.train.precision == "auto"))


def _placement(recipe: Recipe, precision: str, world: World) -> Placement:
    padded, adapted, trust = recipe.engine == "padded", recipe.adapter.rank is not None, recipe.model.trust_remote_code
    budget = recipe.train.max_tokens
    return Placement(world, padded, budget, precision, True, adapted, trust_remote_code=trust, adapter=recipe.adapter)
