"""The columns that users' reward functions and environments read, as far as their signatures tell."""

import inspect
from collections.abc import Iterable
from typing import Any

from regraft.core.calling import accepted_kwargs
from regraft.core.user_code import load
from regraft.data.dialogues import PROMPT_LIKE


def taken_columns(rewards: Iterable[Any], environment: Any) -> list[str]:
    """A reward takes a column by naming it. An environment writes the prompt, so its `reset(**row)` takes them all."""
    names: list[str] = []
    for code in (load(reward.function) for reward in rewards if reward.function):
        names += inspect.signature(code.__call__ if inspect.isclass(code) else code).parameters
    prompt_columns = dict.fromkeys(PROMPT_LIKE.split("|"))
    for factory in environment.values() if isinstance(environment, dict) else filter(None, [environment]):
        reset = getattr(load(factory), "reset", None)  # A function that makes an environment has none to look at.
        names += accepted_kwargs(reset, prompt_columns) if callable(reset) else prompt_columns
    return names
