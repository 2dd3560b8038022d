"""Users' tools and environments, as TRL takes them, and one rollout's calls to them."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeFloat, PlainSerializer, PositiveFloat, PositiveInt, field_validator

from regraft.core.calling import MAIN_THREAD_HINT, WRONG_THREAD, Dispatcher, Worker, accepted_kwargs, is_async
from regraft.core.errors import CodeError, DataError, SettingsError, summarize
from regraft.core.fingerprints import code_fingerprint
from regraft.core.progress import log
from regraft.core.redaction import hide
from regraft.core.settings import Settings
from regraft.core.tokens import Chat
from regraft.core.user_code import Code, code_list, load, name_of, recipe_value, wrap_user_errors
from regraft.data.cells import ensure_list
from regraft.data.chats import BadChat, arguments_of, tool_schema
from regraft.rollouts.media import as_content, has_media_part, opened, read_returned

VERL_CLASSES = {"tool": ("create", "execute", "release"), "interaction": ("start_interaction", "generate_response")}
VERL_HINT = "Give an `environment`: its `reset(**row)` gets the row's extra_info, and its methods are the tools."


def _recipe_values(environment: Any) -> Any:
    if isinstance(environment, dict):
        return {name: recipe_value(spec) for name, spec in environment.items()}
    return recipe_value(environment)


def _refuse_verl(value: Any) -> Any:
    code = load(value) if isinstance(value, str) else value
    for kind, methods in VERL_CLASSES.items():
        if all(hasattr(code, method) for method in methods):
            raise SettingsError(f"{name_of(code)} is a verl {kind}. {VERL_HINT}")
    return value


class WithTools(Settings):
    tools: list[Code] = Field([], description="Typed, documented functions that the model may call, sync or async.")
    environment: Annotated[Any, PlainSerializer(_recipe_values)] = Field(
        None, description="A class with `reset(**row)`, whose public methods are tools; or several, by name."
    )

    @field_validator("environment")
    @classmethod
    def _check_environments(cls, value: Any) -> Any:
        return {k: _refuse_verl(v) for k, v in value.items()} if isinstance(value, dict) else _refuse_verl(value)

    @field_validator("tools", mode="before")
    @classmethod
    def _tools_as_list(cls, value: Any) -> Any:
        return list(map(_refuse_verl, code_list(value)))


class TurnSettings(Settings):
    max_turns: PositiveInt = Field(10, description="The most replies in a trajectory. Each may take `max_new_tokens`.")
    tool_timeout: PositiveFloat = Field(60.0, description="Seconds for one call of a tool or an environment.")
    max_tool_tokens: PositiveInt | None = Field(
        None, description="A longer result is cut. Default: only one that does not fit, to a quarter of the context."
    )
    tool_concurrency: PositiveInt = Field(64, description="Calls that may run at once. 1 suits code with no locks.")
    tool_threads: bool = Field(
        True, description="If false, sync code runs as in TRL: in the main thread, with no limit."
    )
    patience: NonNegativeFloat = Field(
        0.5, description="Seconds in a step that sampling waits for tools in all, before it goes on without them."
    )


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


class Observation(NamedTuple):
    """What follows a reply: tools' results, or an environment's messages. With none, the trajectory is over."""

    messages: Chat
    failed: Sequence[bool] = ()  # For tools' results, whether each call failed.


class Reply(str):
    """A reply's text, which can also be indexed as its message: environments are written for either."""

    message: Mapping[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


class Toolbox:
    """The tools and environment factories that a recipe names. Only the main process creates environments."""

    def __init__(self, code: WithTools, settings: TurnSettings) -> None:
        self.functions, self.settings, self.dispatcher = list(map(load, code.tools)), settings, Dispatcher()
        named = code.environment if isinstance(code.environment, dict) else {None: code.environment}
        self.factories: dict[str | None, Any] = {name: load(spec) for name, spec in named.items() if spec is not None}
        by_key = {f"tools[{index}]": tool for index, tool in enumerate(code.tools)}
        by_key |= {f"environment.{name}" if name else "environment": named[name] for name in self.factories}
        self.code = {f"{key}.function": code_fingerprint(value) for key, value in by_key.items()}
        self.concurrency = threading.Semaphore(settings.tool_concurrency)
        self._warned: set[tuple[str, type]] = set()

    def environment_name(self, row: Mapping[str, Any]) -> str | None:
        """The name of the environment that a row picks, or None if the environments have no names."""
        if None in self.factories or not self.factories:
            return None
        if (name := str(row.get("environment"))) not in self.factories:
            names = ", ".join(map(str, self.factories))
            raise DataError(f"Its `environment` is {name!r:.40}, and not one of: {names}.")
        return name

    def inspect_environments(self) -> dict[str | None, EnvironmentSpec]:
        specs = {}
        for name, factory in (self.factories or {None: None}).items():
            with wrap_user_errors(f"Making the environment {name_of(factory)}"):
                environment = factory() if factory else None
            if factory and not callable(getattr(environment, "reset", None)):
                raise SettingsError(f"The environment {name_of(factory)} needs a method `reset(**row)`.")
            specs[name] = EnvironmentSpec(
                list(map(_schema, self.tools_of(environment).values())),
                type(environment).__name__ if hasattr(environment, "get_reward") else None,
                environment is not None and bool(accepted_kwargs(environment.reset, {"extra_info": None})),
            )
        return specs

    def tools_of(self, environment: Any) -> dict[str, Callable[..., Any]]:
        hooks = ("reset", "get_reward", "step") if _takes_replies(environment) else ("reset", "get_reward")
        # Look at the class, so that no property is evaluated.
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        methods = [getattr(environment, name) for name in names if not (name.startswith("_") or name in hooks)]
        tools: dict[str, Callable[..., Any]] = {}
        for tool in (*self.functions, *methods):
            if tools.setdefault(name_of(tool), tool) is not tool:
                raise SettingsError(f"Two tools are called {name_of(tool)}, so the model could not tell them apart.")
        return tools

    def warn_once(self, name: str, error: BaseException) -> None:
        """Log each type of error once, since a model's mistake and a bug in the tool look alike from here."""
        if (name, type(error)) not in self._warned:
            self._warned.add((name, type(error)))
            reason = f"{type(error).__name__}: {summarize(error)}"
            log.warning("A call of %s failed, as the model is told and tool_errors counts. %s", name, reason)


class Episode:
    """One rollout's environment and tool calls. Call its methods in threads that the dispatcher spawned."""

    def __init__(self, toolbox: Toolbox, row: Mapping[str, Any], row_number: int, tool_names: Sequence[str]) -> None:
        """`tool_names` are the tools that its prompt offers."""
        self.toolbox, self._row, self._row_number, self._tool_names = toolbox, row, row_number, tool_names
        self.worker = Worker(toolbox.dispatcher, toolbox.settings.tool_timeout, not toolbox.settings.tool_threads)
        self.environment: Any = None

    def create_environment(self) -> bool:
        """Create the environment, and return whether its `reset` is async."""
        if factory := self.toolbox.factories.get(self.toolbox.environment_name(self._row)):
            with self._calling(f"Making the environment {name_of(factory)}"):
                self.environment = self.worker.call(factory)
        return is_async(getattr(self.environment, "reset", None))

    def reset(self) -> dict[str, Any]:
        """Reset the environment, and return a message of what it adds to the prompt's last one."""
        if self.environment is None:
            return _user_message("")
        row = {name: opened(copy.deepcopy(cell)) for name, cell in self._row.items()}
        if None not in self.toolbox.factories:
            row.pop("environment", None)  # That column only picks the environment.
        with self._calling(f"{name_of(self.environment)}.reset"):
            content = self.worker.call(self.environment.reset, **accepted_kwargs(self.environment.reset, row))
            return _user_message("" if content is None else content)

    def step(self, message: Mapping[str, Any]) -> Observation:
        if calls := message.get("tool_calls"):  # In order, since one may depend on what another did.
            results, failed = zip(*map(self._call_tool, calls), strict=True)
            return Observation(list(results), failed)
        if not _takes_replies(self.environment):
            return Observation([])
        reply = Reply(message["content"])
        reply.message = message
        with self._calling(f"{name_of(self.environment)}.step"):
            if (response := self.worker.call(self.environment.step, reply)) is None:
                return Observation([])
            entries = ensure_list(as_content(response))
            is_content = isinstance(response, str) or any(map(_is_part, entries))
            return Observation([_user_message(entries)] if is_content else read_returned(entries))

    def reward(self) -> Any:
        if not hasattr(self.environment, "get_reward"):
            return None
        with self._calling(f"{name_of(self.environment)}.get_reward"):
            return self.worker.call(self.environment.get_reward)

    def _call_tool(self, call: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
        """Call the tool. Returns the result's message, and whether the call failed."""
        name, failed, message = call["function"]["name"], False, dict[str, Any]()
        try:
            if name not in self._tool_names:
                raise LookupError(f"Tool {name} not found.")
            with self.toolbox.concurrency:
                result = self.worker.call(self.toolbox.tools_of(self.environment)[name], **arguments_of(call))
                message = _read_result(result)
            text = hide(message["content"], known_only=True)
        except (Exception, SystemExit) as error:
            self.toolbox.warn_once(name if name in self._tool_names else "an unknown tool", error)
            text, failed = str({"error": hide(str(error)) or type(error).__name__}), True  # As TRL words it.
        if WRONG_THREAD.search(text[:1000]) and self.toolbox.settings.tool_threads:  # The tool caught that error.
            raise CodeError(f"The tool {name} says: {text:.300}. {MAIN_THREAD_HINT}")
        return message | {"role": "tool", "name": name, "tool_call_id": call["id"], "content": text}, failed

    @contextmanager
    def _calling(self, callee: str) -> Iterator[None]:
        """Keep within `rollout.tool_concurrency`, and name the row and the `callee` in any error."""
        with self.toolbox.concurrency, wrap_user_errors(f"On row {self._row_number}, {callee}"):
            try:
                yield
            except BadChat as error:
                raise CodeError(f"On row {self._row_number}, {callee} gave no text or messages: {error}.") from None


def _takes_replies(environment: Any) -> bool:
    """Whether its `step` is a hook. One that takes nothing, or documents its arguments, is a tool, as in TRL."""
    if not callable(step := getattr(environment, "step", None)):
        return False
    names = list(inspect.signature(step).parameters)
    return names == ["message"] or (bool(names) and "Args:" not in (inspect.getdoc(step) or ""))


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return tool_schema(tool)
    except BadChat as error:
        hint = " A method that is no tool must begin with `_`." if inspect.ismethod(tool) else ""
        raise SettingsError(f"{name_of(tool)}: {str(error).rstrip('.')}.{hint}") from None


def _is_part(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "type" in entry and "role" not in entry


def _user_message(content: Any) -> dict[str, Any]:
    return read_returned([{"role": "user", "content": as_content(content)}])[0]


def _read_result(result: Any) -> dict[str, Any]:
    """A message of a tool's result: its content parts, if that is what it returned, or else its text."""
    content = as_content(result)
    is_texts = isinstance(content, list) and content and all(_is_part(p) and p["type"] == "text" for p in content)
    return _user_message(content if is_texts or has_media_part(content) else str(result))
