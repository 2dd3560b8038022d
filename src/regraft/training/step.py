"""One training step: a batch from one stream, its updates, and the line that reports them."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from regraft.backbone.backbone import Backbone
from regraft.backbone.model import Model
from regraft.errors import RunError
from regraft.progress import log
from regraft.training.objective import Stream
from regraft.training.optimizer import Optimizer, ParameterGroup, rate_factor
from regraft.training.order import Mixture
from regraft.training.settings import TrainSettings

T = TypeVar("T")
SMALLEST_BUDGET = 16


class Step(NamedTuple):
    line: dict[str, Any]  # For metrics.jsonl.
    counts: dict[str, int]  # What it adds to the run's totals.
    samples: list[Mapping[str, Any]]


class Stepper:
    def __init__(self, model: Model, streams: Mapping[str, Stream], settings: TrainSettings) -> None:
        self.model, self.streams, self.settings, self.world = model, streams, settings, model.world
        self.mixture = Mixture(streams, settings)
        held = _held_modules(streams)
        self.modules = {"": model} | {name: module for name, module in held.items() if not isinstance(module, Model)}
        parts = (part for module in (model, *held.values()) for part in module.modules())
        self.engines = list(dict.fromkeys(part.engine for part in parts if isinstance(part, Backbone)))
        self.optimizer = Optimizer(self._parameter_groups(), settings, self.world)

    def step(self, step: int) -> Step:
        started = time.perf_counter()
        # Seeded by the step, so that a checkpoint needs no random state and evaluation cannot disturb it.
        seeds = np.random.SeedSequence([self.settings.seed, step, self.world.dp_rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        self.set_mode(training=True)
        name, places = self.mixture.batch(step)
        data, objective, _ = self.streams[name]
        factor, before = rate_factor(self.settings, step, self.mixture.steps), self._counters()
        figures: dict[str, list[float]] = defaultdict(list)
        updates, applied = self.within_memory(partial(objective.updates, [data[i] for i in places], step)), 0
        for update in updates:
            own = self.within_memory(partial(self.optimizer.accumulate, update))
            outcome = self.optimizer.apply(own["loss"], factor)
            applied += outcome.applied
            for figure, value in {**own, "grad_norm": outcome.norm, **update.figures}.items():
                figures[figure].append(value)
        counts = {counter: value - before[counter] for counter, value in self._counters().items()}
        counts["skipped_updates"] = len(updates) - applied
        line = {
            "step": step,
            **({"set": name} if name else {}),
            **{figure: fmean(values) for figure, values in figures.items()},
            "learning_rate": factor * self.optimizer.groups[0].learning_rate,
            **{counter: count for counter, count in counts.items() if count or counter == "tokens"},
            "seconds": time.perf_counter() - started,
        }
        return Step(line, counts, [sample for update in updates for sample in update.samples])

    def within_memory(self, work: Callable[[], T]) -> T:
        """`work` changes no weight, so if any process runs out of memory, all do it again on a smaller budget."""
        while True:
            try:
                result = work()
                self.world.all_gather(None)
                return result
            except torch.OutOfMemoryError as error:
                if self.world.sharded:  # The others are waiting inside a layer, where nothing can reach them.
                    raise RunError("Out of device memory. Lower train.max_tokens, or set train.recompute.") from None
                self.world.give_up(error)
            self._halve_budgets()

    def set_mode(self, training: bool) -> None:
        for module in self.modules.values():
            if module.training != training:
                module.train(training)

    def _halve_budgets(self) -> None:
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
            "texts_cut": self.model.texts_cut,
        }

    def _parameter_groups(self) -> list[ParameterGroup]:
        names: dict[nn.Parameter, str] = {}
        for prefix, module in self.modules.items():
            for name, weight in module.named_parameters(prefix):
                if weight.requires_grad:
                    names.setdefault(weight, name)
        rates = {prefix: rate for s in self.streams.values() for prefix, rate in s.objective.learning_rates.items()}
        groups = {
            key: ParameterGroup({}, rate) for key, rate in {"": self.settings.learning_rate or 0, **rates}.items()
        }
        for weight, name in names.items():
            groups[max(filter(name.startswith, groups), key=len)].parameters[name] = weight
        return list(groups.values())


def _held_modules(streams: Mapping[str, Stream]) -> dict[str, nn.Module]:
    """The modules among the objectives' attributes, by names that are the same after a restart."""
    held: dict[str, nn.Module] = {}
    for stream in sorted(streams):
        for name, module in _modules_in(vars(streams[stream].objective)):
            if module not in held.values():
                held[f"{stream}.{name}" if name in held else name] = module
    return held


def _modules_in(values: Mapping[Any, Any]) -> Iterator[tuple[str, nn.Module]]:
    for name, value in values.items():
        if isinstance(value, nn.Module):
            yield str(name), value
        elif isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", item) for key, item in items if isinstance(item, nn.Module))
