"""The one training loop: when to step, evaluate, save and stop. It knows no family of models."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from regraft.errors import GOING_ON, Interrupted, RegraftError, RewardError, RunError, SettingsError
from regraft.evaluation.result import Evaluator, Findings, Metrics, signed_metric
from regraft.progress import log, track
from regraft.signals import StopRequest
from regraft.training.board import Board
from regraft.training.checkpoints import Progress
from regraft.training.run import Plan, Run
from regraft.training.step import Stepper

SECONDS_BETWEEN_CHECKPOINTS = 600
MOST_FAILED_STEPS = 12  # Enough for an fp16 loss scale to come all the way down.


class Loop:
    def __init__(self, stepper: Stepper, evaluators: Mapping[str, Evaluator], plan: Plan, run: Run) -> None:
        self.stepper, self.evaluators, self.plan, self.run = stepper, evaluators, plan, run
        self.model, self.settings, self.world = stepper.model, stepper.settings, stepper.world
        self.progress = Progress()
        self.stop = StopRequest()
        self._board: Board | None = None
        self._saved_step, self._saved_at = 0, time.monotonic()

    def train(self, overwrite: str | None = None) -> dict[str, Any]:
        """Start, resume or extend the run. Returns its result. `overwrite` names a command that replaces the run."""
        # Ray starts a command again when a worker dies, and that must not remove what it has done.
        replaces = self.world.on_main(lambda: bool(overwrite) and (self.run.record or {}).get("begun_by") != overwrite)
        if not replaces and (result := self.world.on_main(lambda: self.run.compare(self.plan))):
            log.info("The run in %s is finished already.", self.run.folder)
            return result
        self._start(replaces, overwrite)
        progress = self.progress
        try:
            with self.stop.listening(), track("Step", self.plan.steps, progress.step) as advance:
                self._after_step()  # A run that was stopped while it evaluated does that first.
                while not self._done:
                    line = self._step()
                    speed = line["tokens"] / line["seconds"]
                    shown = "".join(f"{name} {line[name]:.4f}  " for name in ("loss", "reward") if name in line)
                    advance(1, shown + f"{speed:,.0f} tokens/s" * bool(speed))
                    self._after_step()
        except RegraftError as error:
            if isinstance(error, RewardError) and progress.step:
                if progress.step > self._saved_step:
                    self._save()
                self.world.on_main(self.run.allow_mended_code)
                log.warning("There is a checkpoint after step %d. %s", progress.step, GOING_ON)
            if progress.step == 0 and self.world.is_main:
                self.run.discard_if_empty()
            raise
        finally:
            if self._board:
                self._board.close()
        return self.world.on_main(self._finish)

    def _start(self, replaces: bool, command: str | None) -> None:
        restored = None if replaces else self.world.on_main(self.run.checkpoints.newest_verified)
        if restored:
            log.info("Resuming %s after step %d.", self.run.folder, restored.step)
            self.stepper.optimizer.restore(self.run.checkpoints.tensors(restored.step))
            for name, stream in self.stepper.streams.items():
                stream.objective.restore(restored.objectives[name])
            self.progress, self._saved_step = restored, restored.step
            if self.plan.steps > (self.run.record or {}).get("steps", 0) and self._stopped_early:
                restored.stale_evaluations = 0
                self.world.on_main(partial(self.run.checkpoints.amend, restored))
        elif self.evaluators:
            # Before anything is written or removed, so that a mistake which shows here leaves no trace.
            self.progress.first = self._evaluate()
        self.world.all_gather(None)  # Every process has read the folder before the first one changes it.
        self.world.on_main(lambda: self.run.begin(self.plan, self.progress.log_sizes, replaces, command))
        if self.settings.tensorboard and self.world.is_main:
            self._board = Board(self.run.folder / "tensorboard", restored.step + 1 if restored else 0)
        if not restored and self.progress.first:
            self._log({"step": 0, "eval": self.progress.first})

    def _step(self) -> dict[str, Any]:
        progress = self.progress
        line, counts, samples = self.stepper.step(progress.step + 1)
        progress.step += 1
        progress.failed_steps = progress.failed_steps + 1 if counts["skipped_updates"] else 0
        progress.totals = {name: progress.totals.get(name, 0) + count for name, count in counts.items()}
        for sample in samples:
            self._log({"step": progress.step, **sample}, "samples.jsonl")
        self._log(line)
        return line

    def _after_step(self) -> None:
        progress, settings = self.progress, self.settings
        if progress.failed_steps >= min(MOST_FAILED_STEPS, self.plan.steps):
            raise RunError(
                f"The loss or its gradient was not finite in {progress.failed_steps} steps in a row, up to step "
                f"{progress.step}; none of them was applied. Lower train.learning_rate, or set train.precision=fp32."
            )
        scheduled = self._done or progress.step % (settings.eval_every or self.stepper.mixture.steps_per_epoch) == 0
        judged = False
        if scheduled and self.evaluators and progress.latest_step < progress.step and not self._stop_signal():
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

    def _evaluate(self) -> Metrics:
        self.stepper.set_mode(training=False)
        findings = self.stepper.within_memory(partial(Findings, self.evaluators, self.model))
        metrics = self.world.on_main(lambda: findings.metrics)  # So that all decide alike, whatever their rounding.
        known = {name: value for name, value in metrics.items() if name.rpartition("/")[2] != "count"}
        if self.settings.best_metric not in known:
            raise SettingsError(f"train.best_metric={self.settings.best_metric} is not one of: {', '.join(known)}.")
        self.progress.details = findings.details()
        shown = (f"{name} {'undefined' if value is None else f'{value:.4g}'}" for name, value in known.items())
        log.info("Step %d: %s", self.progress.step, ", ".join(shown))
        return metrics

    def _judge(self, metrics: Metrics) -> None:
        progress = self.progress
        progress.latest, progress.latest_step = metrics, progress.step
        if progress.best is None or self._score(metrics) > self._score(progress.best):
            progress.best, progress.best_step, progress.stale_evaluations = metrics, progress.step, 0
        else:
            progress.stale_evaluations += 1
        self._log({"step": progress.step, "eval": metrics})

    def _save(self) -> None:
        progress = self.progress
        progress.objectives = {name: stream.objective.state() for name, stream in self.stepper.streams.items()}
        metrics = progress.latest if progress.latest_step == progress.step else None
        self.model.history = self.plan.card | {"step": progress.step, "metrics": metrics}
        tensors, write = self.stepper.optimizer.tensors(), self.model.writer()

        def save() -> None:
            self.run.checkpoints.save(progress, tensors, lambda draft: write(draft, self.run.model.resolve()))
            self.run.checkpoints.prune(progress.step, keep=2)

        self.world.on_main(save)
        self._saved_step, self._saved_at = progress.step, time.monotonic()

    def _finish(self) -> dict[str, Any]:
        progress = kept = self.progress
        if self.settings.keep == "best" and progress.best_step:
            kept = self.run.checkpoints.verified(progress.best_step) or progress
        step, after = kept.step, kept.latest
        result = {"model": str(self.run.model), "steps": progress.step, "kept_step": step, **progress.totals}
        result |= {"before": progress.first, "after": after} if after else {}
        self.run.finish(step, result, kept.details)
        self.run.checkpoints.prune(progress.step, keep=1)
        if self._stopped_early:
            log.info("Stopped early: %d evaluations brought no new best.", progress.stale_evaluations)
        if cut := progress.totals.get("texts_cut"):
            log.warning("%d training inputs were cut to model.max_length.", cut)
        if skipped := progress.totals.get("skipped_updates"):
            log.warning("%d updates were not applied, because their loss or gradient was not finite.", skipped)
        if after and self._score(after) < self._score(progress.first):
            log.warning("The run ended worse than it began, by held-out %s.", self.settings.best_metric)
        log.info("Saved step %d as %s.", step, self.run.model)
        return result

    def _score(self, metrics: Metrics | None) -> float:
        return signed_metric(self.settings.best_metric, metrics)

    def _log(self, line: dict[str, Any], name: str = "metrics.jsonl") -> None:
        if self.world.is_main:
            self.progress.log_sizes[name] = self.run.log(name, line)
            if self._board and name == "metrics.jsonl":
                self._board.add(line)

    def _stop_signal(self) -> int:
        """The signal that asks the run to stop, whichever process got it; else 0."""
        return max(self.world.all_gather(self.stop.signal_number))

    @property
    def _stopped_early(self) -> bool:
        return 0 < (self.settings.early_stop or 0) <= self.progress.stale_evaluations

    @property
    def _done(self) -> bool:
        return self.progress.step >= self.plan.steps or self._stopped_early
