"""`fit`: the loop of `train`, for a model and streams that a script has made itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from regraft.commands.plan import defaults_of
from regraft.commands.running import new_command, train_in
from regraft.commands.upgrade import upgrade_run
from regraft.core.errors import ModelError, SettingsError
from regraft.core.fingerprints import code_fingerprint, data_fingerprint, weights_fingerprint
from regraft.core.settings import merge
from regraft.core.user_code import load, recipe_value
from regraft.engine.cpu.allocator import tuned_for_training
from regraft.inference.loading import ModelRequest
from regraft.models.model import Model
from regraft.models.parameter_counts import describe_parameters
from regraft.models.settings import AdapterSettings
from regraft.training.callbacks import Callbacks
from regraft.training.functions import FunctionObjective, checked_evaluator, checked_stream
from regraft.training.loop import Loop
from regraft.training.objective import Stream
from regraft.training.runs.plan import Plan
from regraft.training.runs.run import Run
from regraft.training.settings import TrainSettings
from regraft.training.step import Stepper, seed_all
from regraft.training.task import Task
from regraft.training.trackers import check_trackers
from regraft.training.weights import freeze

M = TypeVar("M", bound=Model)


@tuned_for_training()
def fit(
    model: M,
    streams: Stream | Sequence[Stream] | Mapping[str, Stream],
    *,
    output: str | Path = "runs/fit",
    evaluators: Any = None,
    callbacks: Any = None,
    overwrite: bool = False,
    **settings: Any,
) -> M:
    """Train `model` in place, in a run that resumes as any other. Returns it, with the weights of the kept step.

    `evaluators` is a function from the model to a dict of metrics, or several by name. `settings` are `train.*` keys.
    """
    if not isinstance(model, Model):
        raise ModelError(f"fit takes a model from regraft.load, not a {type(model).__name__}.")
    values = merge({}, settings)
    asked, run = TrainSettings.parse(values.pop("train", {}) | values), Run(output)
    check_trackers(asked.all_trackers)
    evaluators = {name: load(evaluator) for name, evaluator in _by_name(evaluators or {}).items()}
    resolved, adapter = _prepare_model(model, asked, has_evaluators=bool(evaluators))
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    folder, initial_weights = run.folder.resolve(), weights_fingerprint(model)
    # `fitted` is the folder of the model's last run, and its weights' fingerprints before and after that run.
    if model.fitted and model.fitted[::2] == (folder, initial_weights):
        initial_weights = model.fitted[1]
    fingerprints = {"model": initial_weights}
    for name, evaluator in evaluators.items():
        fingerprints[f"evaluators.{name}".rstrip(".") + ".function"] = code_fingerprint(evaluator, values=False)
    try:
        freeze(model, resolved.freeze)
        seed_all(resolved.seed)
        streams = {name: checked_stream(stream, model) for name, stream in _by_name(streams).items()}
        if not streams:
            raise SettingsError("fit needs a stream to train on.")
        functions = list(_by_name(callbacks or {}).values())
        stepper, callbacks = Stepper(model, streams, resolved), Callbacks(functions, model)
        run.protect({"model": model.source})
        model.check_savable(run.model.resolve())
        plan = _make_plan(stepper, adapter, functions, fingerprints | callbacks.code)
        plan = upgrade_run(run, overwrite=overwrite).apply_to(plan)
        evaluators = {name: checked_evaluator(evaluator) for name, evaluator in evaluators.items()}
        loop = Loop(stepper, evaluators, callbacks, plan, run)
        result = train_in(run, lambda world: loop, new_command(overwrite), model.world)
        loop.restore(result["kept_step"])
        stepper.set_mode(training=False)
    finally:
        for weight in trainable:
            weight.requires_grad_(True)
        model.eval().fitted = folder, initial_weights, weights_fingerprint(model)
    return model


def _make_plan(stepper: Stepper, adapter: AdapterSettings, callbacks: list[Any], fingerprints: dict[str, str]) -> Plan:
    model, streams = stepper.model, stepper.streams
    for name, (data, objective, _) in streams.items():
        code = objective.function.function if isinstance(objective, FunctionObjective) else objective
        key = f"stream {name}".strip()
        fingerprints |= {key: data_fingerprint(data), f"{key}.function": code_fingerprint(code)}
    recipe = {
        "task": "fit",
        "model": {"name": model.source.name, **model.saved_settings()},
        "adapter": adapter.model_dump(),
        "weights": {name: stream.weight for name, stream in streams.items() if name},
        "train": stepper.settings.model_dump(mode="json"),
        "callbacks": list(map(recipe_value, callbacks)),
    }
    rows, card = {"read": sum(len(stream.data) for stream in streams.values())}, {"bases": [model.source.name]}
    defaults, summary = defaults_of(TrainSettings, "train."), tuple(describe_parameters(model))
    return Plan(recipe, fingerprints, stepper.mixture.steps, rows, card, defaults, summary)


def open_for_training(request: ModelRequest, adapter: Mapping[str, Any]) -> Model:
    settings = AdapterSettings.parse(adapter, "adapter.")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # A script that is run again then starts from the same new weights.
        model: Model = request.open(training=True, new_adapter=settings.rank is not None, adapter=settings)
        model.prepare_for_training(settings)
    return model


def _by_name(values: Any) -> dict[str, Any]:
    """Turn `values` into a dict by name. A single value gets the empty name, and a list is numbered from 1."""
    if isinstance(values, Mapping):
        return {str(name): value for name, value in values.items()}
    values = list(values) if type(values) in (list, tuple) else [values]
    return {str(number) if len(values) > 1 else "": value for number, value in enumerate(values, 1)}


def _prepare_model(model: Model, asked: TrainSettings, has_evaluators: bool) -> tuple[TrainSettings, AdapterSettings]:
    """Set the model up for training, and return the settings with their defaults resolved."""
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
    keep = asked.step_to_keep(has_evaluators)
    return asked.updated({"keep": keep, "precision": model.precision, "learning_rate": rate}), adapter
