"""Reward functions as people write them for TRL and for verl: how they are called, and what they may return."""

import inspect
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch

from regraft.core.calling import MAIN_THREAD_HINT, WRONG_THREAD, Dispatcher, Worker, accepted_kwargs, is_async
from regraft.core.errors import CodeError, SettingsError, summarize
from regraft.core.media import media_of
from regraft.core.progress import log
from regraft.core.redaction import hide
from regraft.core.user_code import load, wrap_user_errors
from regraft.data.dialogues import PROMPT_LIKE, as_chat
from regraft.rollouts.media import opened, opened_chat
from regraft.rollouts.trajectories import Trajectory

RewardOutput = dict[str, Any]  # For one trajectory: its `score`, and whatever else is to be logged.
HOOK_PREFIX = "/"  # The prefix of the keys that came from the hooks `log_extra` and `log_metric`.
ASYNC_CONCURRENCY, FIRST_RETRY_DELAY = 32, 0.25
PLURALS = {"trajectory": "trajectories", "stop_text": "stop_texts", "environment": "environments"}


class RewardFunction:
    def __init__(self, name: str, code: Any, settings: Any, dispatcher: Dispatcher) -> None:
        self.name, self.settings, self.dispatcher = name, settings, dispatcher
        self.function, self.options = code, dict(settings.options or {})
        if inspect.isclass(code) or _is_factory(code, self.options):
            with wrap_user_errors(f"Making the reward {name}"):
                self.function, self.options = code(**self.options), {}
        self._parameters = inspect.signature(self.function).parameters
        if unknown := self.options.keys() - accepted_kwargs(self.function, self.options):
            raise SettingsError(f"The reward {name} has no argument {min(unknown)!r}, which its options give.")
        self._is_verl_style = "solution_str" in self._parameters
        # By default it runs in the main thread, since it may use signals or the seeded generators.
        self.in_main_thread = not (is_async(self.function) or settings.timeout or settings.concurrency)

    def start(self, trajectories: Sequence[Trajectory], state: Any, failed: threading.Event) -> list[Future[Any]]:
        """Start the calls, which may cost money, unless `failed` is set. Futures give {trajectory index: output}."""
        per_sample, all_indices = self._is_verl_style or self.settings.concurrency, range(len(trajectories))
        calls = iter([[index] for index in all_indices] if per_sample else [all_indices])

        def work() -> dict[int, RewardOutput]:
            outputs: dict[int, RewardOutput] = {}
            with closing(Worker(self.dispatcher, self.settings.timeout, self.in_main_thread)) as worker:
                scorer = partial(self._call_with_retries, worker, state)
                while not failed.is_set() and (indices := next(calls, None)):
                    batch = [trajectories[index] for index in indices]
                    try:
                        outputs |= zip(indices, run_reward(scorer, self.name, batch), strict=True)
                    except BaseException:
                        failed.set()
                        raise
            return outputs

        threads = self.settings.concurrency or (ASYNC_CONCURRENCY if per_sample and is_async(self.function) else 1)
        return [self.dispatcher.spawn(work) for _ in range(min(threads, len(trajectories)))]

    def _call_with_retries(self, worker: Worker, state: Any, trajectories: Sequence[Trajectory]) -> Any:
        for attempt in range(self.settings.retries or 0):
            try:
                return self._call(worker, state, trajectories)
            except Exception as error:
                reason = f"{type(error).__name__}: {summarize(error)}"
                log.warning("The reward %s is tried again after %s", self.name, reason)
                time.sleep(min(FIRST_RETRY_DELAY * 2**attempt, 30))
        return self._call(worker, state, trajectories)

    def _call(self, worker: Worker, state: Any, trajectories: Sequence[Trajectory]) -> Any:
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
        results = worker.call(self.function, **accepted_kwargs(self.function, kwargs) | self.options)
        results = list(results) if hasattr(results, "__iter__") and not self._is_verl_style else [results]
        if wrong := [column for column, values in columns.items() if len(values) != len(trajectories)]:
            raise ValueError(f"log_extra({wrong[0]!r}) needs a value for each of the {len(trajectories)} completions")
        columns |= {name: [sum(values) / len(values)] * len(trajectories) for name, values in metrics.items()}
        outputs = list(map(_as_output, results))  # `run_reward` checks their number.
        for name, values in columns.items():
            for output, value in zip(outputs, values, strict=False):
                output[HOOK_PREFIX + name] = value
        return outputs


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
        hint = f" {MAIN_THREAD_HINT}" if WRONG_THREAD.search(str(error)) else ""
        raise CodeError(f"The reward {name} failed on {rows}: {reason}{hint}") from error
    if len(results) != len(batch):
        raise CodeError(f"The reward {name} gave {len(results)} scores for {len(batch)} completions, on {rows}.")
    return [_validate(name, t.row, _as_output(result)) for t, result in zip(batch, results, strict=True)]


def requested_columns(rewards: Iterable[Any], environment: Any) -> list[str]:
    """The columns that rewards name as arguments, and the prompt's columns that an environment's `reset` accepts."""
    names: list[str] = []
    for code in (load(reward.function) for reward in rewards if reward.function):
        names += inspect.signature(code.__call__ if inspect.isclass(code) else code).parameters
    prompt_columns = dict.fromkeys(PROMPT_LIKE.split("|"))
    for factory in environment.values() if isinstance(environment, dict) else filter(None, [environment]):
        reset = getattr(load(factory), "reset", None)  # A factory function has no `reset` to inspect.
        names += accepted_kwargs(reset, prompt_columns) if callable(reset) else prompt_columns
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
