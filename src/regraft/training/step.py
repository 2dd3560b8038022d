"""One training step: a batch from one stream, its updates, and the line that reports them."""

import gc
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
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
from regraft.training.weights import embeddings_of, held_modules, parameter_groups, refuse_untrained

T = TypeVar("T")
SMALLEST_BUDGET = 16


class Step(NamedTuple):
    line: dict[str, Any]  # For metrics.jsonl.
    counts: dict[str, int]  # What it adds to the run's totals.
    samples: list[Mapping[str, Any]]
    failure: CodeError | None  # What cut it short.


class Stepper:
    def __init__(self, model: Model, streams: Mapping[str, Stream], settings: TrainSettings) -> None:
        self.model, self.streams, self.settings, self.world = model, streams, settings, model.world
        self.mixture = Mixture(streams, settings)
        held = held_modules(streams)
        self.modules = {"": model} | {name: module for name, module in held.items() if not isinstance(module, Model)}
        # FSDP computes with copies of the weights, so there they cannot be told.
        self._inspected = {
            name for name, own in streams.items() if not _users_code(own.objective) or self.world.sharded
        }
        self.engines = _engines(model, *held.values())
        self._plain_modules = {
            name: own.to(model.device) for name, own in self.modules.items() if name and not _engines(own)
        }
        self._router_losses = router_losses(model, settings.router_loss)
        rates = {prefix: rate for own in streams.values() for prefix, rate in own.objective.learning_rates.items()}
        groups = parameter_groups(self.modules, {"": settings.learning_rate or 0, **rates})
        self.optimizer = Optimizer(groups, settings, self.world, embeddings_of(self.modules))
        for engine in self.engines:  # Now that every model is there. Gradients and moments are still to come.
            engine.size_budgets(12 * sum(local_shard(weight).numel() for weight in self.optimizer.parameters.values()))

    def step(self, step: int) -> Step:
        started = time.perf_counter()
        # Seeded by the step, so that a checkpoint needs no random state and evaluation cannot disturb it.
        seed_all(self.settings.seed, step, self.world.dp_rank)
        self.set_mode(training=True)
        self.note_progress(step - 1)
        name, places = self.mixture.batch(step)
        data, objective, _ = self.streams[name]
        factor, before = lr_factor(self.settings, step, self.mixture.steps), self._counters()
        figures: dict[str, list[float]] = defaultdict(list)

        def guarded(work: Callable[..., T], *arguments: Any) -> T:
            with self._blaming(objective):
                return work(*arguments)

        state, updates, outcomes, failure = objective.state(), [], [], None
        try:
            updates = self.within_memory(partial(guarded, lambda: objective.updates([data[i] for i in places], step)))
            if objective.looks_ahead and step < self.mixture.steps:
                following, places = self.mixture.batch(step + 1)
                self.streams[following].objective.prepare([self.streams[following].data[i] for i in places], step + 1)
            for router_loss in self._router_losses:
                updates = list(map(router_loss.added_to, updates))
            for update in updates if name in self._inspected else map(partial(self._inspecting, name), updates):
                own = self.within_memory(partial(guarded, self._accumulate, update))
                outcomes.append(outcome := self.optimizer.apply(own["loss"], factor))
                for figure, value in {**own, "grad_norm": outcome.norm, **update.figures}.items():
                    figures[figure].append(value)
        except CodeError as error:
            if not outcomes:
                objective.restore(state)
                raise
            failure = error  # The weights have changed, so the step counts.
        counts = {counter: value - before[counter] for counter, value in self._counters().items()}
        counts["skipped_updates"] = sum(not outcome.applied for outcome in outcomes)
        line = {
            "step": step,
            **({"set": name} if name else {}),
            **{figure + "_" * (figure in ("step", "set", "eval")): fmean(values) for figure, values in figures.items()},
            "learning_rate": factor * self.optimizer.groups[0].learning_rate,
            **{counter: count for counter, count in counts.items() if count or counter == "tokens"},
            "seconds": time.perf_counter() - started,
        }
        return Step(line, counts, [sample for update in updates for sample in update.samples], failure)

    def note_progress(self, done: int) -> None:
        for stream in self.streams.values():
            stream.objective.note_progress(done, self.mixture.steps, done / self.mixture.steps_per_epoch)

    def try_user_losses(self) -> None:
        """Take each user's loss of its first examples. No weight changes."""
        self.note_progress(0)
        self.set_mode(training=True)
        for name, (data, objective, _) in self.streams.items():
            with self._blaming(objective):
                batch = [data[i] for i in range(min(len(data), self.settings.batch_size))]
                for update in objective.updates(batch, 1)[:1] if _users_code(objective) else ():
                    self.optimizer.accumulate(update if name in self._inspected else self._inspecting(name, update))

    def tensors(self) -> dict[str, Tensor]:
        """All that resuming needs of the modules and the optimizer. Every process must call this."""
        return self.optimizer.tensors() | {name: own.clone() for name, own in self._buffers().items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.optimizer.restore(tensors)
        for name, own in self._buffers().items():
            own.copy_(tensors.get(name, own))

    def within_memory(self, work: Callable[[], T]) -> T:
        """`work` changes no weight, so if any process runs out of memory, all do it again on a smaller budget."""
        while True:
            try:
                result = work()
                self.world.all_gather(None)
                return result
            except CodeError as error:
                self.world.give_up(error)
                raise
            except torch.OutOfMemoryError as error:
                if self.world.sharded:  # The others are waiting inside a layer, where nothing can reach them.
                    raise RunError("Out of device memory. Lower train.max_tokens, or set train.recompute.") from None
                self.world.give_up(error)
            self._halve_budgets()

    def set_mode(self, training: bool) -> None:
        for module in self.modules.values():
            if module.training != training:
                module.train(training)

    def _accumulate(self, update: Update) -> dict[str, float]:
        with sparse_lookups(self.engines):
            return self.optimizer.accumulate(update)

    def _halve_budgets(self) -> None:
        for engine in self.engines:
            engine.auto_budget, engine.budgets = False, None
        if max((engine.max_tokens // 2 for engine in self.engines), default=0) < SMALLEST_BUDGET:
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

    def _blaming(self, objective: Objective) -> AbstractContextManager[None]:
        """A user's loss can also fail after it has returned, in the backward pass."""
        return wrap_user_errors(title) if (title := _users_code(objective)) else nullcontext()

    def _inspecting(self, name: str, update: Update) -> Update:
        def parts() -> Iterator[Mapping[str, Tensor]]:
            for part in update.parts():
                refuse_untrained(part["loss"], self.optimizer.parameters.values())
                yield part

        self._inspected.add(name)
        return update._replace(parts=parts)

    def _buffers(self) -> dict[str, Tensor]:
        return {f"buffer/{n}": own for prefix, m in self._plain_modules.items() for n, own in m.named_buffers(prefix)}


def seed_all(*keys: int) -> None:
    """Python's and NumPy's generators too, since a user's code may draw from those."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _users_code(objective: Objective) -> str | None:
    """Its title, if any is run."""
    titles = (own.title for own in vars(objective).values() if isinstance(own, UserFunction))
    return next(
        titles, None if type(objective).__module__.startswith("regraft.") else f"The objective {name_of(objective)}"
    )


def _engines(*modules: nn.Module) -> list[Engine]:
    return list(dict.fromkeys(part.engine for own in modules for part in own.modules() if isinstance(part, Backbone)))
