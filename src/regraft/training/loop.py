"""The one training loop."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch

from regraft.errors import GOING_ON, Interrupted, RegraftError, RewardError, RunError, SettingsError
from regraft.metrics.direction import signed_metric
from regraft.progress import log, track
from regraft.signals import StopRequest
from regraft.training.board import Board
from regraft.training.checkpoints import Progress
from regraft.training.optimizer import Optimizer, rate_factor
from regraft.training.order import Order
from regraft.training.run import Plan, Run, finite
from regraft.training.settings import TrainSettings
from regraft.training.task import Metrics, Task
from regraft.world import World

T = TypeVar("T")
SAVE_MEMORY = "An adapter, a quantized base, or parallel.strategy=fsdp on more processes takes less."
SECONDS_BETWEEN_CHECKPOINTS = 600
MOST_FAILED_STEPS = 12  # Enough for an fp16 loss scale to come all the way down.


def count_steps(size: int, settings: TrainSettings) -> int:
    return settings.max_steps or settings.epochs * -(-size // settings.batch_size)


class Loop:
    def __init__(self, task: Task, settings: TrainSettings, plan: Plan, run: Run, world: World) -> None:
        self.task, self.settings, self.plan, self.run, self.world = task, settings, plan, run, world
        self.order = Order(task.size, settings.batch_size, settings.seed, settings.shuffle)
        self.optimizer = Optimizer(task.parameter_groups(), settings, world)
        self.progress = Progress()
        self.stop = StopRequest()
        self._board: Board | None = None
        self._saved_step, self._saved_at = 0, time.monotonic()

    def train(self, overwrite: str | None = None) -> dict[str, Any]:
        """Start, resume or extend the run. Returns its result. `overwrite` names a command that replaces the run."""
        # Ray starts a command again when a worker dies, and that must not remove what it has done.
        replaces = self.world.on_main(
            lambda: overwrite is not None and (self.run.record or {}).get("begun_by") != overwrite
        )
        if not replaces and (result := self.world.on_main(lambda: self.run.compare(self.plan))):
            log.info("The run in %s is finished already.", self.run.folder)
            return result
        self._start(replaces, overwrite)
        progress = self.progress
        try:
            with self.stop.listening(), track("Step", self.plan.steps, progress.step) as advance:
                self._after_step()  # A run that was stopped while it evaluated does that first.
                while not self._done:
                    line = self.step()
                    self._log(line)
                    speed = line["tokens"] / line["seconds"]
                    shown = "".join(f"{name} {line[name]:.4f}  " for name in ("loss", "reward") if name in line)
                    advance(1, shown + f"{speed:,.0f} tokens/s" * bool(speed))
                    self._after_step()
        except RegraftError as error:
            if isinstance(error, RewardError) and progress.step:
                if progress.step > self._saved_step:
                    self._save()
                self.world.on_main(self.run.allow_mended_rewards)
                log.warning("There is a checkpoint after step %d. %s", progress.step, GOING_ON)
            if progress.step == 0 and self.world.is_main:
                self.run.discard_if_empty()
            raise
        finally:
            if self._board:
                self._board.close()
        return self.world.on_main(self._finish)

    def step(self) -> dict[str, Any]:
        """Make the next step. Returns its line for metrics.jsonl."""
        started, step = time.perf_counter(), self.progress.step + 1
        # Seeded by the step, so that a checkpoint needs no random state and evaluation cannot disturb it.
        torch.manual_seed(
            int(np.random.SeedSequence([self.settings.seed, step, self.world.dp_rank]).generate_state(1)[0])
        )
        self._set_mode(training=True)
        factor = rate_factor(self.settings, step, self.plan.steps)
        before = self.task.counters()
        figures: dict[str, list[float]] = defaultdict(list)
        failed = 0
        for update in self._within_memory(partial(self.task.updates, self.order.batch(step), step)):
            own = self._within_memory(partial(self.optimizer.accumulate, update))
            outcome = self.optimizer.apply(own["loss"], factor)
            failed += not outcome.applied
            for sample in update.samples:
                self._log({"step": step, **sample}, "samples.jsonl")
            for name, value in {**own, "grad_norm": outcome.norm, **update.figures}.items():
                figures[name].append(value)
        counts = {name: value - before[name] for name, value in self.task.counters().items()}
        counts["skipped_updates"] = failed
        self.progress.step = step
        self.progress.failed_steps = self.progress.failed_steps + 1 if failed else 0
        self.progress.totals = {name: self.progress.totals.get(name, 0) + count for name, count in counts.items()}
        return {
            "step": step,
            **{name: fmean(values) for name, values in figures.items()},
            "learning_rate": factor * self.optimizer.groups[0].learning_rate,
            **{name: count for name, count in counts.items() if count or name == "tokens"},
            "seconds": time.perf_counter() - started,
        }

    def _within_memory(self, work: Callable[[], T]) -> T:
        """`work` changes no weight, so if any process runs out of memory, all do it again on a smaller budget."""
        while True:
            try:
                result = work()
                self.world.all_gather(None)
                return result
            except torch.OutOfMemoryError as error:
                if self.world.sharded:  # The others are waiting inside a layer, where nothing can reach them.
                    raise RunError(
                        "Out of device memory. Lower train.max_tokens, or set train.recompute=true."
                    ) from None
                self.world.give_up(error)
            if (budget := self.task.shrink()) is None:
                raise RunError(
                    "Out of device memory, even with one example at a time. "
                    "Lower model.max_length, or set train.recompute=true."
                )
            log.warning("Out of device memory. Going on with train.max_tokens=%d, which gives the same result.", budget)
            gc.collect()
            torch.cuda.empty_cache()

    def _start(self, replaces: bool, command: str | None) -> None:
        restored = None if replaces else self.world.on_main(self.run.checkpoints.newest_verified)
        if restored:
            log.info("Resuming %s after step %d.", self.run.folder, restored.step)
            self.optimizer.restore(self.run.checkpoints.tensors(restored.step))
            self.task.restore(restored.task)
            self.progress, self._saved_step = restored, restored.step
            if self.plan.steps > (self.run.record or {}).get("steps", 0) and self._stopped_early:
                restored.stale_evaluations = 0
                self.world.on_main(partial(self.run.checkpoints.amend, restored))
        else:
            # Before anything is written or removed, so that a mistake which shows here leaves no trace.
            self.progress.first = self._evaluate()
        self.world.all_gather(None)  # Every process has read the folder before the first one changes it.
        self.world.on_main(lambda: self.run.begin(self.plan, self.progress.log_sizes, replaces, command))
        if self.settings.tensorboard and self.world.is_main:
            self._board = Board(self.run.folder / "tensorboard", restored.step + 1 if restored else 0)
        if not restored and self.progress.first:
            self._log({"step": 0, "eval": self.progress.first})

    def _after_step(self) -> None:
        progress, settings = self.progress, self.settings
        if progress.failed_steps >= min(MOST_FAILED_STEPS, self.plan.steps):
            raise RunError(
                f"The loss or its gradient was not finite in {progress.failed_steps} steps in a row, up to step "
                f"{progress.step}; none of them was applied. Lower train.learning_rate, or set train.precision=fp32."
            )
        last = progress.step == self.plan.steps
        scheduled = last or progress.step % (settings.eval_every or self.order.steps_per_epoch) == 0
        judged = False
        if scheduled and progress.first and progress.latest_step < progress.step and not self._stop_signal():
            with suppress(Interrupted):
                with self.stop.at_once(safe=self.world.size == 1):
                    metrics = self._evaluate()
                self._judge(metrics)
                judged = True
        overdue = time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
        due = progress.step % settings.save_every == 0 if settings.save_every else any(self.world.all_gather(overdue))
        is_best = settings.keep == "best" and progress.best_step == progress.step
        stopping = self._stop_signal()
        if progress.step > self._saved_step:
            if due or is_best or stopping or self._done:
                self._save()
        elif judged:
            self.world.on_main(lambda: self.run.checkpoints.amend(progress))
        if stopping:
            log.warning("Stopped after step %d. %s", progress.step, GOING_ON)
            raise Interrupted(stopping)

    def _evaluate(self) -> Metrics | None:
        self._set_mode(training=False)
        own = self._within_memory(self.task.evaluate)
        metrics = self.world.on_main(lambda: own)  # So that all processes decide alike, whatever their rounding.
        if metrics is None:
            return None
        if self.settings.best_metric not in metrics.keys() - {"count"}:
            known = ", ".join(name for name in metrics if name != "count")
            raise SettingsError(f"train.best_metric={self.settings.best_metric} is not one of: {known}.")
        self.progress.portrait, metrics = getattr(metrics, "portrait", {}), finite(metrics)
        log.info("Step %d: %s", self.progress.step, describe(metrics))
        return metrics

    def _judge(self, metrics: Metrics | None) -> None:
        progress = self.progress
        self._log({"step": progress.step, "eval": metrics})
        progress.latest, progress.latest_step = metrics, progress.step
        if progress.best is None or self._signed_metric(metrics) > self._signed_metric(progress.best):
            progress.best, progress.best_step, progress.stale_evaluations = metrics, progress.step, 0
        else:
            progress.stale_evaluations += 1

    def _save(self) -> None:
        progress = self.progress
        progress.task = self.task.state()
        card = {"step": progress.step, "metrics": progress.latest if progress.latest_step == progress.step else None}
        tensors, write = self.optimizer.tensors(), self.task.model_writer(self.plan.card | card)

        def save() -> None:
            self.run.checkpoints.save(self.progress, tensors, lambda draft: write(draft, self.run.model.resolve()))
            self.run.checkpoints.prune(self.progress.step, keep=2)

        self.world.on_main(save)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def _finish(self) -> dict[str, Any]:
        progress = kept = self.progress
        if self.settings.keep == "best" and progress.best_step:
            kept = self.run.checkpoints.verified(progress.best_step) or progress
        step, after = kept.step, kept.latest
        result = {"model": str(self.run.model), "steps": progress.step, "kept_step": step, **progress.totals}
        result |= {"before": progress.first, "after": after} if after else {}
        self.run.finish(step, result, kept.portrait)
        self.run.checkpoints.prune(progress.step, keep=1)
        if self._stopped_early:
            log.info("Stopped early: %d evaluations brought no new best.", progress.stale_evaluations)
        if cut := progress.totals.get("texts_cut"):
            log.warning("%d training inputs were cut to model.max_length.", cut)
        if skipped := progress.totals.get("skipped_updates"):
            log.warning("%d updates were not applied, because their loss or gradient was not finite.", skipped)
        if after and self._signed_metric(after) < self._signed_metric(progress.first):
            log.warning("The run ended worse than it began, by held-out %s.", self.settings.best_metric)
        log.info("Saved step %d as %s.", step, self.run.model)
        return result

    def _signed_metric(self, metrics: Metrics | None) -> float:
        return signed_metric(self.settings.best_metric, metrics)

    def _log(self, line: dict[str, Any], name: str = "metrics.jsonl") -> None:
        if self.world.is_main:
            self.progress.log_sizes[name] = self.run.log(name, line)
            if self._board and name == "metrics.jsonl":
                self._board.add(line)

    def _stop_signal(self) -> int:
        """The signal that asks the run to stop, whichever process got it; else 0."""
        return max(self.world.all_gather(self.stop.signal_number))

    def _set_mode(self, training: bool) -> None:
        for module in self.task.modules():
            if module.training != training:
                module.train(training)

    @property
    def _stopped_early(self) -> bool:
        return self.progress.stale_evaluations >= (self.settings.early_stop or np.inf)

    @property
    def _done(self) -> bool:
        return self.progress.step >= self.plan.steps or self._stopped_early


def describe(metrics: Metrics) -> str:
    shown = (
        f"{name} {'undefined' if value is None else f'{value:.4g}'}"
        for name, value in metrics.items()
        if name != "count"
    )
    return ", ".join(shown)
