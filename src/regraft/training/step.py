"""One training step: a batch from one stream, its updates, and the line that reports them."""

import gc
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.errors import CodeError, RunError
from regraft.core.progress import log
from regraft.core.user_code import UserFunction, name_of, wrap_user_errors
from regraft.engine.cpu.embedding import sparse_lookups
from regraft.engine.engine import Engine
from regraft.engine.parallel.world import local_shard
from regraft.models.backbone import Backbone
from regraft.models.model import Model
from regraft.training.objective import Objective, Stream, Update
from regraft.training.optimizer import Optimizer, lr_factor
from regraft.training.order import Mixture
from regraft.training.router_loss import router_losses
from regraft.training.settings import TrainSettings
from regraft.training.weights import check_all_trained, embedding_weights, objective_modules, parameter_groups

T = TypeVar("T")
MIN_BUDGET = 16
RESERVED_KEYS = ("step", "set", "eval")  # In a line of metrics.jsonl. A metric of such a name gets an underscore.


class StepResult(NamedTuple):
    line: dict[str, Any]  # The step's line in metrics.jsonl.
    counts: dict[str, int]  # What it adds to the run's totals.
    samples: list[Mapping[str, Any]]
    failure: CodeError | None  # The error that ended it after some of its updates were applied.


class Stepper:
    def __init__(self, model: Model, streams: Mapping[str, Stream], settings: TrainSettings) -> None:
        self.model, self.streams, self.settings, self.world = model, streams, settings, model.world
        self.mixture = Mixture(streams, settings)
        held = objective_modules(streams)
        self.modules = {"": model} | {name: module for name, module in held.items() if not isinstance(module, Model)}
        # Only a user's loss needs `check_all_trained`. FSDP computes with copies of weights, so it cannot be checked.
        self._unchecked = {n for n, s in streams.items() if _user_code_title(s.objective) and not self.world.sharded}
        self.engines = _engines(model, *held.values())
        self._plain_modules = {name: m.to(model.device) for name, m in self.modules.items() if name and not _engines(m)}
        self._router_losses = router_losses(model, settings.router_loss)
        rates = {prefix: rate for s in streams.values() for prefix, rate in s.objective.learning_rates.items()}
        groups = parameter_groups(self.modules, {"": settings.learning_rate or 0, **rates})
        self.optimizer = Optimizer(groups, settings, self.world, embedding_weights(self.modules))
        for towers in filter(None, (engine.trunk.towers for engine in self.engines)):
            towers.in_training = True
        for engine in self.engines:  # Every model is loaded now. Gradients and two moments will take 12 bytes a weight.
            engine.size_budgets(12 * sum(local_shard(weight).numel() for weight in self.optimizer.parameters.values()))

    def step(self, step: int) -> StepResult:
        started = time.perf_counter()
        # Seeded by the step, so that a checkpoint needs no random state and evaluation cannot disturb it.
        seed_all(self.settings.seed, step, self.world.dp_rank)
        self.set_mode(training=True)
        self.note_progress(step - 1)
        name, indices = self.mixture.batch(step)
        data, objective, _ = self.streams[name]
        factor, before = lr_factor(self.settings, step, self.mixture.steps), self._counters()
        metrics: dict[str, list[float]] = defaultdict(list)

        def make_updates() -> Any:
            with wrap_user_errors(_user_code_title(objective)):
                return objective.updates([data[i] for i in indices], step)

        def accumulate(update: Update) -> dict[str, float]:
            # A user's loss can also fail in the backward pass.
            with wrap_user_errors(_user_code_title(objective)), sparse_lookups(self.engines):
                return self.optimizer.accumulate(update)

        state, updates, outcomes, failure = objective.state(), [], [], None
        try:
            updates = self.within_memory(make_updates)
            if objective.looks_ahead and step < self.mixture.steps:
                next_name, next_indices = self.mixture.batch(step + 1)
                next_data, next_objective, _ = self.streams[next_name]
                next_objective.prepare([next_data[i] for i in next_indices], step + 1)
            for router_loss in self._router_losses:
                updates = list(map(router_loss.added_to, updates))
            for update in self._with_weight_check(name, updates):
                means = self.within_memory(partial(accumulate, update))
                applied, grad_norm = self.optimizer.apply(means["loss"], factor)
                outcomes.append(applied)
                for metric, value in {**means, "grad_norm": grad_norm, **update.figures}.items():
                    metrics[f"{metric}_" if metric in RESERVED_KEYS else metric].append(value)
        except CodeError as error:
            if not outcomes:
                objective.restore(state)
                raise
            failure = error  # The weights have changed, so the step counts.
        if self.settings.blend and step == self.mixture.steps:
            self.optimizer.blend()
        counts = {counter: value - before[counter] for counter, value in self._counters().items()}
        counts["skipped_updates"] = outcomes.count(False)
        line = {
            "step": step,
            **({"set": name} if name else {}),
            **{metric: fmean(values) for metric, values in metrics.items()},
            "learning_rate": factor * self.optimizer.groups[0].learning_rate,
            **{counter: count for counter, count in counts.items() if count or counter == "tokens"},
            "seconds": time.perf_counter() - started,
        }
        return StepResult(line, counts, [sample for update in updates for sample in update.samples], failure)

    def note_progress(self, done: int) -> None:
        for stream in self.streams.values():
            stream.objective.note_progress(done, self.mixture.steps, done / self.mixture.steps_per_epoch)

    def try_user_losses(self) -> None:
        """For a dry run: compute each user-written loss on its first batch. No weight changes."""
        self.note_progress(0)
        self.set_mode(training=True)
        for name, (data, objective, _) in self.streams.items():
            if title := _user_code_title(objective):
                with wrap_user_errors(title):
                    batch = [data[i] for i in range(min(len(data), self.settings.batch_size))]
                    for update in self._with_weight_check(name, objective.updates(batch, 1)[:1]):
                        self.optimizer.accumulate(update)

    def tensors(self) -> dict[str, Tensor]:
        """The weights, buffers and optimizer state for a checkpoint. Every rank must call this."""
        return self.optimizer.tensors() | {name: buffer.clone() for name, buffer in self._buffers().items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.optimizer.restore(tensors)
        for name, buffer in self._buffers().items():
            buffer.copy_(tensors.get(name, buffer))

    def within_memory(self, work: Callable[[], T]) -> T:
        """Run `work`, which changes no weight. If any process runs out of memory, all retry on a smaller budget."""
        while True:
            try:
                result = work()
                self.world.all_gather(None)
                return result
            except CodeError as error:
                self.world.abort(error)
                raise
            except torch.OutOfMemoryError as error:
                if self.world.sharded:  # The others are waiting inside a layer, where nothing can reach them.
                    raise RunError("Out of device memory. Lower train.max_tokens, or set train.recompute.") from None
                self.world.abort(error)
            self._halve_budgets()

    def set_mode(self, training: bool) -> None:
        for module in self.modules.values():
            if module.training != training:
                module.train(training)

    def _halve_budgets(self) -> None:
        for engine in self.engines:
            engine.auto_budget, engine.budgets = False, None
        if max((engine.max_tokens // 2 for engine in self.engines), default=0) < MIN_BUDGET:
            raise RunError(
                "Out of device memory, even with one example at a time. "
                "Lower model.max_length, or set train.recompute=true."
            )
        for engine in self.engines:
            engine.max_tokens = max(engine.max_tokens // 2, 1)
        budget = self.engines[0].max_tokens
        log.warning("Out of device memory. Going on with train.max_tokens=%d, which gives the same result.", budget)
        gc.collect()
        torch.cuda.empty_cache()

    def _counters(self) -> dict[str, int]:
        return {
            "tokens": sum(self.world.all_gather_dp(sum(engine.tokens for engine in self.engines))),
            "padded_tokens": sum(engine.padded_tokens for engine in self.engines),
            "texts_cut": self.model.num_truncated,
        }

    def _with_weight_check(self, stream: str, updates: list[Update]) -> list[Update]:
        """Make a stream's first updates check that every weight which their loss depends on is trained."""

        def checked_parts(update: Update) -> Iterator[Mapping[str, Tensor]]:
            for part in update.parts():
                check_all_trained(part["loss"], self.optimizer.parameters.values())
                yield part

        if not (updates and stream in self._unchecked):
            return updates
        self._unchecked.remove(stream)
        return [update._replace(parts=partial(checked_parts, update)) for update in updates]

    def _buffers(self) -> dict[str, Tensor]:
        modules = self._plain_modules.items()
        return {f"buffer/{name}": buffer for prefix, module in modules for name, buffer in module.named_buffers(prefix)}


def seed_all(*keys: int) -> None:
    """Seed torch, and also Python's and NumPy's generators, since a user's code may draw from those."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _user_code_title(objective: Objective) -> str | None:
    """How errors should name the user's code that this objective runs. None if it runs none."""
    for value in vars(objective).values():
        if isinstance(value, UserFunction):
            return value.title
    return None if type(objective).__module__.startswith("regraft.") else f"The objective {name_of(objective)}"


def _engines(*modules: nn.Module) -> list[Engine]:
    backbones = (child for module in modules for child in module.modules() if isinstance(child, Backbone))
    return list(dict.fromkeys(backbone.engine for backbone in backbones))
