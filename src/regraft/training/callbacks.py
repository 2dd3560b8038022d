"""Users' functions that are called with each line of metrics.jsonl."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from regraft.core.errors import RunError
from regraft.core.fingerprints import code_fingerprint
from regraft.core.user_code import UserFunction, wrap_user_errors
from regraft.engine.parallel.world import World
from regraft.evaluation.result import nonfinite_to_none
from regraft.models.model import Model


class Callbacks:
    """They run in the first process alone, so that what they write or send happens once."""

    def __init__(self, given: Sequence[Any], model: Model) -> None:
        # Without the values that they read, which are often counters and flags.
        self.code = {f"callbacks[{n}].function": code_fingerprint(own, values=False) for n, own in enumerate(given)}
        self._model, self._world = model, model.world
        self._functions = [UserFunction("The callback", own, {}) for own in given]
        for function in self._functions:
            function.bind(("record", "model"))

    def call(self, line: dict[str, Any]) -> bool:
        """Whether any asks to end the run. Every process must call this."""

        def call() -> bool:
            with _alone(self._model):
                answers = [
                    own(record=json.loads(json.dumps(nonfinite_to_none(line))), model=self._model)
                    for own in self._functions
                ]
            return any(map(_is_true, answers))

        return bool(self._functions) and self._world.on_main(call)

    def state(self) -> dict[str, Any]:
        """What those with a `state_dict` give."""
        states = {}
        for key, own in self._stateful("state_dict"):
            with wrap_user_errors(f"{own.title}'s state_dict, which must give JSON values,"):
                states[key] = json.dumps(own.function.state_dict())  # As text, which can hold an infinity.
        return states

    def restore(self, states: dict[str, Any]) -> None:
        for key, own in self._stateful("load_state_dict"):
            if key in states:
                with wrap_user_errors(own.title):
                    own.function.load_state_dict(json.loads(states[key]))

    def _stateful(self, method: str) -> list[tuple[str, UserFunction]]:
        return [(f"{n} {own.title}", own) for n, own in enumerate(self._functions) if hasattr(own.function, method)]


def _is_true(answer: Any) -> bool:
    """A callback that ends with `file.write(...)` returns a number, and does not mean to stop."""
    return answer is True or (getattr(answer, "dtype", None) in (np.bool_, torch.bool) and bool(answer))


@contextmanager
def _alone(model: Model) -> Iterator[None]:
    """Within this the model runs in this process, and does not wait for the others."""

    def refuse(*_: Any) -> None:
        raise RunError("A callback cannot run or save a model that is split over processes. Use parallel.strategy=ddp.")

    world = model.world
    parts = [*model.modules(), *(backbone.engine for backbone in model.backbones)] if world.size > 1 else []
    holders: list[Any] = [part for part in parts if hasattr(part, "world")]
    with ExitStack() as stack:
        for backbone in model.backbones if world.sharded else ():
            stack.enter_context(backbone.engine.trunk.network.register_forward_pre_hook(refuse, prepend=True))
        for holder in holders:
            holder.world = World(world.device)
            stack.callback(setattr, holder, "world", world)
        yield
