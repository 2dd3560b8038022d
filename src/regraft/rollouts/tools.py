"""Users' tools and environments, as TRL takes them, and the calls to them. These run in a worker."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from regraft.core.calling import CallTimeout, accepted_kwargs, call
from regraft.core.errors import CodeError, DataError, SettingsError, summarize
from regraft.core.redaction import hide
from regraft.core.tokens import Chat
from regraft.core.user_code import name_of, wrap_user_errors
from regraft.data.cells import ensure_list
from regraft.data.chats import BadChat, arguments_of, tool_schema
from regraft.generation.sampling import Seed
from regraft.rollouts.media import as_content, has_media_part, opened, read_returned
from regraft.rollouts.settings import VERL_HINT


class EnvironmentSpec(NamedTuple):
    """What every process must know of an environment, or of the tools where there is none."""

    schemas: list[dict[str, Any]]  # The tools' JSON schemas.
    reward_name: str | None  # The environment's name, if it has a `get_reward`.
    takes_extra_info: bool

    def check_extra_info(self, row: Mapping[str, Any], unused: Sequence[str]) -> None:
        """Refuse tool arguments in a verl row's `extra_info` if no tool would get them."""
        if self.takes_extra_info or "extra_info" in unused or not isinstance(row.get("extra_info"), Mapping):
            return
        for key in ("tools_kwargs", "interaction_kwargs"):
            if row["extra_info"].get(key):
                hint = f"{VERL_HINT} To train without it, set data.unused=extra_info."
                raise DataError(f"verl's extra_info.{key} would reach no tool. {hint}")


class ToolResult(NamedTuple):
    message: dict[str, Any]
    error: tuple[str, str] | None = None  # Its type and its summary, if the call failed.


class Reply(str):
    """A reply's text, which can also be indexed as its message: environments are written for either."""

    message: Mapping[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


class ToolHost:
    """The tools, and one environment that is made when it is needed."""

    def __init__(self, functions: Sequence[Any], factory: Any, timeout: float) -> None:
        self.functions, self.factory, self.timeout = functions, factory, timeout
        self.shared: list[Any] = []  # The environment, and then whatever else rewards hold proxies of.

    @property
    def environment(self) -> Any:
        return self.shared[0] if self.shared else None

    def inspect(self) -> EnvironmentSpec:
        self.create()
        environment = self.environment
        if self.factory and not callable(getattr(environment, "reset", None)):
            raise SettingsError(f"The environment {name_of(self.factory)} needs a method `reset(**row)`.")
        return EnvironmentSpec(
            list(map(_schema, self._tools().values())),
            type(environment).__name__ if hasattr(environment, "get_reward") else None,
            environment is not None and bool(accepted_kwargs(environment.reset, {"extra_info": None})),
        )

    def create(self) -> None:
        """It has no time limit, since it may start a container."""
        if self.factory and not self.shared:
            with wrap_user_errors(f"Making the environment {name_of(self.factory)}"):
                self.shared = [call(self.factory, None)]

    def reset(self, row: Mapping[str, Any], row_number: int, seed: Seed) -> Chat | dict[str, Any]:
        """Return the prompt that the environment gives, or a message of what it adds to the prompt's last one."""
        seed_generators(seed)
        reset = self.environment.reset
        with self._naming_errors("reset", row_number):
            result = call(partial(reset, **opened(accepted_kwargs(reset, dict(row)))), self.timeout)
            if isinstance(result, Mapping | list | tuple) and any(map(_is_message, ensure_list(result))):
                return read_returned(ensure_list(result))
            return _user_message("" if result is None else result)

    def call_tool(self, tool_call: Mapping[str, Any]) -> ToolResult:
        try:
            tool = self._tools()[tool_call["function"]["name"]]
            message = _read_result(call(partial(tool, **arguments_of(tool_call)), self.timeout))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Some libraries raise their timeouts as a BaseException.
            return failed_call(error)
        return ToolResult(message | {"content": hide(message["content"], known_only=True)})

    def step(self, message: Mapping[str, Any], row_number: int) -> Chat:
        """The environment's answer to a reply that has no call."""
        if not _takes_replies(self.environment):
            return []
        reply = Reply(message["content"])
        reply.message = message
        with self._naming_errors("step", row_number):
            if (response := call(partial(self.environment.step, reply), self.timeout)) is None:
                return []
            entries = ensure_list(as_content(response))
            is_content = isinstance(response, str) or any(map(_is_part, entries))
            return [_user_message(entries)] if is_content else read_returned(entries)

    def get_reward(self, row_number: int) -> Any:
        with self._naming_errors("get_reward", row_number):
            return call(self.environment.get_reward, self.timeout)

    def release(self) -> None:
        """End a rollout. An environment is closed if it can be, and otherwise serves the next, as in TRL."""
        del self.shared[1:]
        if _can_close(environment := self.environment):
            self.shared = []
            with wrap_user_errors(f"{name_of(environment)}.close"):
                call(environment.close, self.timeout)

    def _tools(self) -> dict[str, Callable[..., Any]]:
        environment = self.environment
        is_hook = {
            "reset": True,
            "get_reward": True,
            "step": _takes_replies(environment),
            "close": _can_close(environment),
        }
        # Look at the class, so that no property is evaluated.
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        methods = [getattr(environment, name) for name in names if not (name.startswith("_") or is_hook.get(name))]
        tools: dict[str, Callable[..., Any]] = {}
        for tool in (*self.functions, *methods):
            if tools.setdefault(name_of(tool), tool) is not tool:
                raise SettingsError(f"Two tools are called {name_of(tool)}, so the model could not tell them apart.")
        return tools

    @contextmanager
    def _naming_errors(self, method: str, row_number: int) -> Iterator[None]:
        """Name the row and the method in any error. A timeout stays one, since it costs only its rollout."""
        callee = f"On row {row_number}, {name_of(self.environment)}.{method}"
        try:
            yield
        except CallTimeout:
            raise
        except BadChat as error:
            raise CodeError(f"{callee} gave no text or messages: {error}.") from None
        except (Exception, SystemExit):
            with wrap_user_errors(callee):
                raise


def failed_call(error: BaseException) -> ToolResult:
    text = str({"error": hide(str(error)) or type(error).__name__})  # As TRL words it.
    return ToolResult({"content": text}, (type(error).__name__, summarize(error)))


def seed_generators(seed: Seed) -> None:
    random.seed(repr(seed))
    np.random.seed(random.getrandbits(32))


def _can_close(environment: Any) -> bool:
    """A `close` that needs arguments, as for a door, is a tool."""
    if not callable(close := getattr(environment, "close", None)):
        return False
    parameters = inspect.signature(close).parameters.values()
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _takes_replies(environment: Any) -> bool:
    """Whether its `step` is a hook. One that takes nothing, or documents its arguments, is a tool, as in TRL.

    A documented `step(message)` may be either. It is a tool if it always returns a text, since a hook ends with None.
    """
    if not callable(step := getattr(environment, "step", None)):
        return False
    signature = inspect.signature(step)
    if "Args:" not in (inspect.getdoc(step) or ""):
        return bool(signature.parameters)
    return list(signature.parameters) == ["message"] and signature.return_annotation not in (str, "str")


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return tool_schema(tool)
    except BadChat as error:
        hint = " A method that is no tool must begin with `_`." if inspect.ismethod(tool) else ""
        raise SettingsError(f"{name_of(tool)}: {str(error).rstrip('.')}.{hint}") from None


def _is_message(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "role" in entry


def _is_part(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "type" in entry and "role" not in entry


def _user_message(content: Any) -> dict[str, Any]:
    return read_returned([{"role": "user", "content": as_content(content)}])[0]


def _read_result(result: Any) -> dict[str, Any]:
    """A message of a tool's result: its content parts, if that is what it returned, or else its text."""
    content = as_content(result)
    is_texts = isinstance(content, list) and content and all(_is_part(p) and p["type"] == "text" for p in content)
    return _user_message(content if is_texts or has_media_part(content) else str(result))
