"""`fit`: the loop of `train`, for a model and streams that a script has made itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from regraft.commands.plan import defaults_of
from regraft.commands.running import new_command, train_in
from regraft.commands.upgrade import upgrade_run
from regraft.core.errors import ModelError, SettingsError
from regraft.core.fingerprints import code_fingerprint, data_fingerprint, weights_fingerprint
from regraft.core.settings import merge
from regraft.core.user_code import load, recipe_value
from regraft.inference.loading import ModelRequest
from regraft.models.model import Model
from regraft.models.parameter_counts import describe_parameters
from regraft.models.settings import AdapterSettings
from regraft.training.callbacks import Callbacks
from regraft.training.functions import FunctionObjective, checked_evaluator, checked_stream
from regraft.training.loop import Loop
from regraft.training.objective import Stream
from regraft.training.runs.run import Plan, Run
from regraft.training.settings import TrainSettings
from regraft.training.step import Stepper, seed_all
from regraft.training.task import Task
from regraft.training.trackers import check_trackers
from regraft.training.weights import freeze


def fit(
    model: Model,
    streams: Stream | Sequence[Stream] | Mapping[str, Stream],
    output: str | Path,
    evaluators: Any,
    callbacks: Any,
    overwrite: bool,
    values: Mapping[str, Any],
) -> None:
    if not isinstance(model, Model):
        raise ModelError(f"fit takes a model from regraft.load, not a {type(model).__name__}.")
    values = merge({}, values)
    asked, run = TrainSettings.parse(values.pop("train", {}) | values), Run(output)
    check_trackers(asked.all_trackers)
    judges = {name: load(own) for name, own in _by_name(evaluators or {}).items()}
    settings, adapter = _resolve(asked, model, bool(judges))
    trainable, folder, start = (
        [w for w in model.parameters() if w.requires_grad],
        run.folder.resolve(),
        weights_fingerprint(model),
    )
    if model.fitted and model.fitted[::2] == (folder, start):  # This very run has brought it to where it is.
        start = model.fitted[1]
    prints = {"model": start} | {
        f"evaluators.{name}.function".replace("..", "."): code_fingerprint(own, values=False)
        for name, own in judges.items()
    }
    try:
        freeze(model, settings.freeze)
        seed_all(settings.seed)
        loop = _loop(model, streams, judges, list(_by_name(callbacks or {}).values()), settings, adapter, prints, run)
        result = train_in(run, lambda world: loop, new_command(overwrite), model.world)
        loop.restore(result["kept_step"])
        loop.stepper.set_mode(training=False)
    finally:
        for weight in trainable:
            weight.requires_grad_(True)
        model.eval().fitted = folder, start, weights_fingerprint(model)


def _loop(
    model: Model,
    streams: Any,
    evaluators: Mapping[str, Any],
    callbacks: list[Any],
    settings: TrainSettings,
    adapter: AdapterSettings,
    prints: dict[str, str],
    run: Run,
) -> Loop:
    ready = {name: checked_stream(own, model) for name, own in _by_name(streams).items()}
    if not ready:
        raise SettingsError("fit needs a stream to train on.")
    stepper, called = Stepper(model, ready, settings), Callbacks(callbacks, model)
    run.protect({"model": model.source})
    model.check_savable(run.model.resolve())
    prints = prints | called.code
    for name, (data, objective, _) in ready.items():
        code = objective.function.function if isinstance(objective, FunctionObjective) else objective
        key = f"stream {name}".strip()
        prints |= {key: data_fingerprint(data), f"{key}.function": code_fingerprint(code)}
    recipe = {
        "task": "fit",
        "model": {"name": model.source.name, **model.saved_settings()},
        "adapter": adapter.model_dump(),
        "weights": {name: stream.weight for name, stream in ready.items() if name},
        "train": settings.model_dump(mode="json"),
        "callbacks": list(map(recipe_value, callbacks)),
    }
    rows, card = {"read": sum(len(own.data) for own in ready.values())}, {"bases": [model.source.name]}
    plan = Plan(recipe, prints, stepper.mixture.steps, frozenset(), rows, card, defaults_of(TrainSettings, "train."))
    plan = replace(plan, summary=tuple(describe_parameters(model)))
    plan = upgrade_run(run).apply_to(plan)
    return Loop(stepper, {name: checked_evaluator(own) for name, own in evaluators.items()}, called, plan, run)


def open_for_training(request: ModelRequest, adapter: Mapping[str, Any]) -> Model:
    settings = AdapterSettings.parse(adapter, "adapter.")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # So that a script which is run again starts from the same new weights.
        model: Model = request.open(training=True, new_adapter=settings.rank is not None, adapter=settings)
        model.prepare_for_training(settings)
    return model


def _by_name(given: Any) -> dict[str, Any]:
    """A lone one has the empty name, and those of a list their numbers."""
    if isinstance(given, Mapping):
        return {str(name): own for name, own in given.items()}
    several = list(given) if type(given) in (list, tuple) else [given]
    return {str(number) if len(several) > 1 else "": own for number, own in enumerate(several, 1)}


def _resolve(asked: TrainSettings, model: Model, held_out: bool) -> tuple[TrainSettings, AdapterSettings]:
    """Prepares the model, too."""
    adapted = any(backbone.peft_model is not None for backbone in model.backbones)
    if model.precision == "int8" or any(b.quantize != "none" and b.peft_model is None for b in model.backbones):
        raise SettingsError("A quantized model is frozen. Load it with training=True and an adapter.")
    if asked.precision not in ("auto", model.precision):
        raise SettingsError(f"The model runs in {model.precision}. Give regraft.load precision={asked.precision!r}.")
    adapter = model.prepare_for_training(AdapterSettings(), asked.recompute)
    for backbone in model.backbones:
        if asked.max_tokens:
            backbone.engine.max_tokens, backbone.engine.auto_budget = asked.max_tokens, False
    rate = Task.learning_rates[adapted] if asked.learning_rate is None else asked.learning_rate
    return asked.updated(
        {"keep": asked.step_to_keep(held_out), "precision": model.precision, "learning_rate": rate}
    ), adapter
