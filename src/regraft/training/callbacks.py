"""Users' functions that are called with each line of metrics.jsonl."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from regraft.core.errors import RunError
from regraft.core.files import nonfinite_to_none
from regraft.core.fingerprints import code_fingerprint
from regraft.core.user_code import UserFunction, wrap_user_errors
from regraft.engine.parallel.world import World
from regraft.models.model import Model


class Callbacks:
    """Runs the callbacks in the first process alone, so that what they write or send happens once."""

    def __init__(self, functions: Sequence[Any], model: Model) -> None:
        # The fingerprints leave out the values that the functions read, which are often counters and flags.
        self.code = {f"callbacks[{n}].function": code_fingerprint(f, values=False) for n, f in enumerate(functions)}
        self._model, self._world = model, model.world
        self._callbacks = [UserFunction("The callback", function, {}) for function in functions]
        for callback in self._callbacks:
            callback.bind(("record", "model"))

    def call(self, line: dict[str, Any]) -> bool:
        """Call each callback, and return whether any asks to end the run. Every rank must call this."""

        def call_all() -> bool:
            text = json.dumps(nonfinite_to_none(line))  # Each gets its own copy.
            with _single_process(self._model):
                answers = [callback(record=json.loads(text), model=self._model) for callback in self._callbacks]
            return any(map(_is_true, answers))

        return bool(self._callbacks) and self._world.on_main(call_all)

    def state(self) -> dict[str, Any]:
        states = {}
        for key, callback in self._having("state_dict").items():
            with wrap_user_errors(f"{callback.title}'s state_dict, which must give JSON values,"):
                states[key] = json.dumps(callback.function.state_dict())  # As text, which can hold an infinity.
        return states

    def restore(self, states: dict[str, Any]) -> None:
        for key, callback in self._having("load_state_dict").items():
            if key in states:
                with wrap_user_errors(callback.title):
                    callback.function.load_state_dict(json.loads(states[key]))

    def _having(self, method: str) -> dict[str, UserFunction]:
        """The callbacks with that method, by their keys in a checkpoint."""
        return {f"{n} {c.title}": c for n, c in enumerate(self._callbacks) if hasattr(c.function, method)}


def _is_true(answer: Any) -> bool:
    """Whether the answer is a boolean true. A number, as from `file.write(...)`, does not mean to stop."""
    return answer is True or (getattr(answer, "dtype", None) in (np.bool_, torch.bool) and bool(answer))


@contextmanager
def _single_process(model: Model) -> Iterator[None]:
    """Run the model in this process alone for this block, without waiting for the others."""

    def refuse(*_: Any) -> None:
        raise RunError("A callback cannot run or save a model that is split over processes. Use parallel.strategy=ddp.")

    world = model.world
    candidates = [*model.modules(), *(backbone.engine for backbone in model.backbones)] if world.size > 1 else []
    holders: list[Any] = [candidate for candidate in candidates if hasattr(candidate, "world")]
    with ExitStack() as stack:
        for backbone in model.backbones if world.sharded else ():
            stack.enter_context(backbone.engine.trunk.network.register_forward_pre_hook(refuse, prepend=True))
        for holder in holders:
            holder.world = World(world.device)
            stack.callback(setattr, holder, "world", world)
        yield
