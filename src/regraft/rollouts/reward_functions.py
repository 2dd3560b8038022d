"""Reward functions as people write them for TRL and for verl: how they are called, and what they may give back."""

import inspect
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch

from regraft.core.calling import IN_MAIN_THREAD, WRONG_THREAD, Dispatcher, Worker, accepted, is_async
from regraft.core.errors import CodeError, SettingsError, summarize
from regraft.core.progress import log
from regraft.core.redaction import hide
from regraft.core.user_code import wrap_user_errors
from regraft.data.chats import without_template_inputs
from regraft.data.dialogues import as_chat
from regraft.rollouts.trajectories import Trajectory

Judgement = dict[str, Any]  # Of one trajectory: its `score`, and whatever else is to be logged.
LOGGED = "/"  # Begins the key of what a function logged by a hook, under a name of its own choice.
ASYNC_AT_ONCE, FIRST_PAUSE = 32, 0.25
PLURALS = {"trajectory": "trajectories", "stop_text": "stop_texts", "environment": "environments"}


class RewardFunction:
    def __init__(self, name: str, code: Any, settings: Any, dispatcher: Dispatcher) -> None:
        self.name, self.settings, self.dispatcher = name, settings, dispatcher
        self.function, self.options = code, dict(settings.options or {})
        if inspect.isclass(code) or _is_factory(code, self.options):
            with wrap_user_errors(f"Making the reward {name}"):
                self.function, self.options = code(**self.options), {}
        self._parameters = inspect.signature(self.function).parameters
        if stray := self.options.keys() - accepted(self.function, self.options):
            raise SettingsError(f"The reward {name} has no argument {min(stray)!r}, which its options give.")
        self._as_in_verl = "solution_str" in self._parameters
        # Code that asks for nothing else runs as a plain call would, since it may use signals or the seeded generators.
        self.is_plain = not (is_async(self.function) or settings.timeout or settings.concurrency)

    def start(self, trajectories: Sequence[Trajectory], state: Any, failed: threading.Event) -> list[Future[Any]]:
        """Each gives judgements by place. Once a call has `failed`, no other is begun, since it may cost money."""
        one_by_one = self._as_in_verl or self.settings.concurrency
        places = range(len(trajectories))
        calls = iter([[place] for place in places] if one_by_one else [places])

        def work() -> dict[int, Judgement]:
            found: dict[int, Judgement] = {}
            with closing(Worker(self.dispatcher, self.settings.timeout, self.is_plain)) as worker:
                while not failed.is_set() and (own := next(calls, None)):
                    part = [trajectories[place] for place in own]
                    try:
                        found |= zip(own, checked(partial(self._retried, worker, state), self.name, part), strict=True)
                    except BaseException:
                        failed.set()
                        raise
            return found

        at_once = self.settings.concurrency or (ASYNC_AT_ONCE if one_by_one and is_async(self.function) else 1)
        return [self.dispatcher.spawn(work) for _ in range(min(at_once, len(trajectories)))]

    def _retried(self, worker: Worker, state: Any, trajectories: Sequence[Trajectory]) -> Any:
        for attempt in range(self.settings.retries or 0):
            try:
                return self._call(worker, state, trajectories)
            except Exception as error:
                log.warning(
                    "The reward %s is tried again after %s: %s", self.name, type(error).__name__, summarize(error)
                )
                time.sleep(min(FIRST_PAUSE * 2**attempt, 30))
        return self._call(worker, state, trajectories)

    def _call(self, worker: Worker, state: Any, trajectories: Sequence[Trajectory]) -> Any:
        columns, metrics = defaultdict[str, list[Any]](list), defaultdict[str, list[float]](list)
        hooks = {
            "trainer_state": state,
            "log_extra": lambda column, values: columns[column].extend(values),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }
        if self._as_in_verl:
            own = trajectories[0]
            named = {k: v for k, v in (hooks | _further(own) | dict(own.columns)).items() if k in self._parameters}
            arguments = named | _for_verl(own)
        else:
            arguments = _for_trl(trajectories) | hooks
        results = worker.call(self.function, **accepted(self.function, arguments) | self.options)
        results = list(results) if hasattr(results, "__iter__") and not self._as_in_verl else [results]
        if wrong := [column for column, values in columns.items() if len(values) != len(trajectories)]:
            raise ValueError(f"log_extra({wrong[0]!r}) needs a value for each of the {len(trajectories)} completions")
        columns |= {name: [sum(values) / len(values)] * len(trajectories) for name, values in metrics.items()}
        logged = [{LOGGED + name: values[i] for name, values in columns.items()} for i in range(len(trajectories))]
        return [_as_judgement(own) | more for own, more in zip(results, logged, strict=False)] + results[len(logged) :]


def checked(scorer: Callable[[Sequence[Trajectory]], Any], name: str, judged: Sequence[Trajectory]) -> list[Judgement]:
    others = sorted({own.row for own in judged} - {judged[0].row})
    rows = f"row {judged[0].row}" + f" or another of its batch ({str(others)[1:-1]:.200})" * bool(others)
    try:
        results = list(scorer(judged))
    except torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit) as error:
        # It is not called again to find the row, since a call may cost money.
        reason = f"{type(error).__name__}: {summarize(error)}" + f" {IN_MAIN_THREAD}" * bool(
            WRONG_THREAD.search(str(error))
        )
        raise CodeError(f"The reward {name} failed on {rows}: {reason}") from error
    if len(results) != len(judged):
        raise CodeError(f"The reward {name} gave {len(results)} scores for {len(judged)} completions, on {rows}.")
    return [_plain(name, own.row, _as_judgement(result)) for own, result in zip(judged, results, strict=True)]


def _is_factory(code: Any, options: Mapping[str, Any]) -> bool:
    """Such as TRL's `get_soft_overlong_punishment`: it could be told nothing of a completion."""
    parameters = inspect.signature(code).parameters.values()
    is_filled = all(own.name in options or own.default not in (own.empty, None) for own in parameters)
    return (
        is_filled and bool(parameters) and not accepted(code, dict.fromkeys(("completions", "prompts", "solution_str")))
    )


def _for_trl(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    names = dict.fromkeys(name for own in trajectories for name in own.columns)
    further = list(map(_further, trajectories))
    return {
        **{plural: [own[name] for own in further] for name, plural in PLURALS.items() if name in further[0]},
        **{name: [own.columns.get(name) for own in trajectories] for name in names},
        "prompts": [without_template_inputs(own.prompt) for own in trajectories],
        "completions": [
            own.completion if isinstance(own.prompt, str) else list(as_chat(own.completion, "assistant"))
            for own in trajectories
        ],
        "completion_ids": [own.ids for own in trajectories],
    }


def _for_verl(own: Trajectory) -> dict[str, Any]:
    row, extra = own.columns, own.columns.get("extra_info")
    judged = row.get("reward_model")
    return {
        "data_source": row.get("data_source"),
        "solution_str": own.completion if isinstance(own.completion, str) else own.text,
        "ground_truth": judged.get("ground_truth") if isinstance(judged, dict) else row.get("ground_truth"),
        # verl counts the prompt, each reply and each answer to one.
        "extra_info": extra if own.messages is None else {**(extra or {}), "num_turns": 2 * len(own.turns)},
    }


def _further(own: Trajectory) -> dict[str, Any]:
    found = {"trajectory": as_chat(without_template_inputs(own.prompt), "user") + as_chat(own.completion, "assistant")}
    return found | {"stop_text": own.stop_text} | ({} if own.environment is None else {"environment": own.environment})


def _as_judgement(result: Any) -> Judgement:
    return dict(result) if isinstance(result, Mapping) and "score" in result else {"score": result}


def _plain(name: str, row: int, judgement: Judgement) -> Judgement:
    """As numbers, texts and None, which any process and any log can take."""
    plain = {str(key): _number(value) for key, value in judgement.items()}
    if plain["score"] is None and judgement["score"] is not None:
        given = hide(repr(judgement["score"]))
        raise CodeError(f"The reward {name} gave {given:.40} on row {row}. Return a number or None.")
    texts = {str(key): hide(str(own)) for key, own in judgement.items() if not isinstance(own, float | None)}
    return {key: texts.get(key) if number is None else number for key, number in plain.items()}


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if math.isfinite(value):
            return float(value)
    return None
