"""Reward functions as people write them for TRL and for verl: how they are called, and what they may return."""

import inspect
import math
import operator
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from regraft.core.calling import accepted_kwargs, call, is_async, spawn_thread
from regraft.core.errors import CodeError, SettingsError, summarize
from regraft.core.media import media_of
from regraft.core.progress import log
from regraft.core.redaction import hide
from regraft.core.shared_state import find_shared_state
from regraft.core.user_code import load, wrap_user_errors
from regraft.core.workers import Worker
from regraft.data.dialogues import PROMPT_LIKE, as_chat
from regraft.data.shapes.references import REFERENCES
from regraft.rollouts.media import opened, opened_chat
from regraft.rollouts.settings import WithTools
from regraft.rollouts.trajectories import Trajectory

RewardOutput = dict[str, Any]  # For one trajectory: its `score`, and whatever else is to be logged.
HOOK_PREFIX = "/"  # The prefix of the keys that came from the hooks `log_extra` and `log_metric`.
ASYNC_CONCURRENCY, FIRST_RETRY_DELAY = 32, 0.25
PLURALS = {"trajectory": "trajectories", "stop_text": "stop_texts", "environment": "environments"}


class RewardFunction:
    def __init__(self, name: str, code: Any, settings: Any) -> None:
        self.name, self.settings = name, settings
        self.function, self.options = code, dict(settings.options or {})
        if inspect.isclass(code) or _is_factory(code, self.options):
            with wrap_user_errors(f"Making the reward {name}"):
                self.function, self.options = code(**self.options), {}
        self._parameters = inspect.signature(self.function).parameters
        if unknown := self.options.keys() - accepted_kwargs(self.function, self.options):
            raise SettingsError(f"The reward {name} has no argument {min(unknown)!r}, which its options give.")
        self._is_verl_style, awaits = "solution_str" in self._parameters, is_async(self.function)
        wants_workers = not awaits and (settings.timeout or settings.concurrency)
        self._in_workers = bool(wants_workers and not find_shared_state([self.function]))
        self.in_background = bool(awaits or self._in_workers or settings.concurrency)

    def score(self, trajectories: Sequence[Trajectory], state: Any, failed: threading.Event) -> list[RewardOutput]:
        """Calls may cost money, so none is begun once `failed` is set."""
        per_sample, all_indices = self._is_verl_style or self.settings.concurrency, range(len(trajectories))
        calls = iter([[index] for index in all_indices] if per_sample else [all_indices])
        outputs: dict[int, RewardOutput] = {}

        def work() -> None:
            # A new worker has the trajectories already, so only their indices are sent.
            worker = Worker(lambda indices: self._call(state, [trajectories[i] for i in indices]), self._in_workers)
            try:
                while not failed.is_set() and (indices := next(calls, None)):
                    scorer, batch = partial(self._with_retries, worker, indices), [trajectories[i] for i in indices]
                    outputs.update(zip(indices, run_reward(scorer, self.name, batch), strict=True))
            except BaseException:
                failed.set()
                raise
            finally:
                worker.kill()

        if self.in_background:
            threads = self.settings.concurrency or (ASYNC_CONCURRENCY if per_sample and is_async(self.function) else 1)
            for future in wait([spawn_thread(work) for _ in range(min(threads, len(trajectories)))]).done:
                future.result()
        else:
            work()
        return [outputs[index] for index in sorted(outputs)]

    def _with_retries(self, worker: Worker, indices: Sequence[int], _: Sequence[Trajectory]) -> Any:
        attempt = partial(worker.run, operator.call, indices, timeout=self.settings.timeout)
        for retry in range(self.settings.retries or 0):
            try:
                return attempt()
            except Exception as error:
                reason = f"{type(error).__name__}: {summarize(error)}"
                log.warning("The reward %s is tried again after %s", self.name, reason)
                time.sleep(min(FIRST_RETRY_DELAY * 2**retry, 30))
        return attempt()

    def _call(self, state: Any, trajectories: Sequence[Trajectory]) -> Any:
        columns, metrics = defaultdict[str, list[Any]](list), defaultdict[str, list[float]](list)
        hooks = {
            "trainer_state": state,
            "log_extra": lambda column, values: columns[column].extend(values),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }
        if self._is_verl_style:
            [trajectory] = trajectories
            optional = hooks | _extra_kwargs(trajectory) | opened(dict(trajectory.columns))
            kwargs = {name: value for name, value in optional.items() if name in self._parameters}
            kwargs |= _verl_kwargs(trajectory)
        else:
            kwargs = _trl_kwargs(trajectories) | hooks
        kwargs = accepted_kwargs(self.function, kwargs) | self.options
        results = call(partial(self.function, **kwargs), self.settings.timeout)
        results = list(results) if hasattr(results, "__iter__") and not self._is_verl_style else [results]
        if wrong := [column for column, values in columns.items() if len(values) != len(trajectories)]:
            raise ValueError(f"log_extra({wrong[0]!r}) needs a value for each of the {len(trajectories)} completions")
        columns |= {name: [sum(values) / len(values)] * len(trajectories) for name, values in metrics.items()}
        outputs = list(map(_as_output, results))  # `run_reward` checks their number.
        for name, values in columns.items():
            for output, value in zip(outputs, values, strict=False):
                output[HOOK_PREFIX + name] = value
        return outputs


def run_functions(
    functions: Mapping[str, RewardFunction], trajectories: Sequence[Trajectory], state: Any
) -> dict[str, list[RewardOutput]]:
    """Those of the main thread run one after the other, while the rest go on in the background."""
    failed = threading.Event()
    scorers = {name: partial(function.score, trajectories, state, failed) for name, function in functions.items()}
    futures = {name: spawn_thread(scorers[name]) for name in functions if functions[name].in_background}
    try:
        outputs = {name: scorers[name]() for name in functions if name not in futures}
        return outputs | {name: future.result() for name, future in futures.items()}
    finally:
        failed.set()


def run_reward(scorer: Callable[[Sequence[Trajectory]], Any], name: str, batch: Sequence[Trajectory]) -> list[Any]:
    """Call any kind of reward, and return a checked `RewardOutput` for each trajectory. Errors name the rows."""
    rows = f"row {batch[0].row}"
    if other_rows := sorted({trajectory.row for trajectory in batch} - {batch[0].row}):
        rows += f" or another of its batch ({str(other_rows)[1:-1]:.200})"
    try:
        results = list(scorer(batch))
    except torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit) as error:  # Not retried row by row to find the cause: calls may cost money.
        reason = f"{type(error).__name__}: {summarize(error)}"
        raise CodeError(f"The reward {name} failed on {rows}: {reason}") from error
    if len(results) != len(batch):
        raise CodeError(f"The reward {name} gave {len(results)} scores for {len(batch)} completions, on {rows}.")
    return [_validate(name, t.row, _as_output(result)) for t, result in zip(batch, results, strict=True)]


def requested_columns(rewards: Iterable[Any], code: WithTools) -> list[str]:
    """The columns that rewards name as arguments, and the prompt's columns that a `reset` or an agent accepts."""
    names = [REFERENCES for reward in rewards if reward.judge]
    for function in (load(reward.function) for reward in rewards if reward.function):
        names += inspect.signature(function.__call__ if inspect.isclass(function) else function).parameters
    prompt_columns = dict.fromkeys(PROMPT_LIKE.split("|"))
    takers = [getattr(load(factory), "reset", None) for factory in code.environments.values()]
    for taker in [load(code.agent)] if code.agent else takers:  # A factory function has no `reset` to inspect.
        names += accepted_kwargs(taker, prompt_columns) if callable(taker) else prompt_columns
    return names


def _is_factory(code: Any, options: Mapping[str, Any]) -> bool:
    """Whether it is a factory, like TRL's `get_soft_overlong_punishment`, which takes options and no completion."""
    parameters = inspect.signature(code).parameters.values()
    needs_only_options = all(p.name in options or p.default not in (p.empty, None) for p in parameters)
    takes_completions = accepted_kwargs(code, dict.fromkeys(("completions", "prompts", "solution_str")))
    return needs_only_options and bool(parameters) and not takes_completions


def _trl_kwargs(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    columns = dict.fromkeys(name for trajectory in trajectories for name in trajectory.columns)
    extras = list(map(_extra_kwargs, trajectories))
    has_media = any(media_of(trajectory.prompt) for trajectory in trajectories)  # Then TRL makes parts of every text.
    return {
        **{plural: [extra[name] for extra in extras] for name, plural in PLURALS.items() if name in extras[0]},
        **{name: [opened(trajectory.columns.get(name)) for trajectory in trajectories] for name in columns},
        "prompts": [opened_chat(trajectory.prompt, has_media) for trajectory in trajectories],
        "completions": [
            opened_chat(t.completion if isinstance(t.prompt, str) else as_chat(t.completion, "assistant"))
            for t in trajectories
        ],
        "completion_ids": [trajectory.ids for trajectory in trajectories],
    }


def _verl_kwargs(trajectory: Trajectory) -> dict[str, Any]:
    row, extra_info = trajectory.columns, trajectory.columns.get("extra_info")
    if trajectory.messages is not None:  # verl counts the prompt, each reply, and each tool or user turn.
        extra_info = {**(extra_info or {}), "num_turns": 2 * len(trajectory.turns)}
    return {
        "data_source": row.get("data_source"),
        "solution_str": trajectory.completion if isinstance(trajectory.completion, str) else trajectory.text,
        "ground_truth": (row["reward_model"] if isinstance(row.get("reward_model"), dict) else row).get("ground_truth"),
        "extra_info": extra_info,
    }


def _extra_kwargs(trajectory: Trajectory) -> dict[str, Any]:
    """Optional arguments for either style. A TRL-style function gets a list of each, named as in `PLURALS`."""
    chat = opened_chat(as_chat(trajectory.prompt, "user") + as_chat(trajectory.completion, "assistant"))
    kwargs = {"trajectory": chat, "stop_text": trajectory.stop_text}
    return kwargs if trajectory.environment is None else kwargs | {"environment": trajectory.environment}


def _as_output(result: Any) -> RewardOutput:
    return dict(result) if isinstance(result, Mapping) and "score" in result else {"score": result}


def _validate(name: str, row: int, output: RewardOutput) -> RewardOutput:
    """Convert the values to finite floats, strings and None, so that they can be sent between ranks and logged."""
    numbers = {str(key): _finite_float(value) for key, value in output.items()}
    if numbers["score"] is None and output["score"] is not None:
        score = hide(repr(output["score"]))
        raise CodeError(f"The reward {name} gave {score:.40} on row {row}. Return a number or None.")
    texts = {str(key): hide(str(value)) for key, value in output.items() if not isinstance(value, float | None)}
    return {key: texts.get(key) if number is None else number for key, number in numbers.items()}


def _finite_float(value: Any) -> float | None:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if math.isfinite(value):
            return float(value)
    return None
