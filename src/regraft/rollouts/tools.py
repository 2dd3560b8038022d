"""Users' tools and environments, as TRL takes them, and one rollout's dealings with them."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from regraft.core.calling import IN_MAIN_THREAD, WRONG_THREAD, Dispatcher, Worker, accepted, is_async
from regraft.core.errors import CodeError, DataError, SettingsError, summarize
from regraft.core.fingerprints import code_fingerprint
from regraft.core.progress import log
from regraft.core.redaction import hide
from regraft.core.settings import Settings, comma_separated
from regraft.core.tokens import Chat
from regraft.core.user_code import Code, load, name_of, recipe_value, wrap_user_errors
from regraft.data.chats import BadChat, arguments_of, read_chat, tool_schema

VERL_CLASSES = {"tool": ("create", "execute", "release"), "interaction": ("start_interaction", "generate_response")}
AS_ENVIRONMENT = "Give an `environment`: its `reset(**row)` gets the row's extra_info, and its methods are the tools."


def _each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda given: {k: change(own) for k, own in given.items()} if isinstance(given, dict) else change(given)


def _checked(given: Any) -> Any:
    code = load(given) if isinstance(given, str) else given
    for kind, methods in VERL_CLASSES.items():
        if all(hasattr(code, method) for method in methods):
            raise SettingsError(f"{name_of(code)} is a verl {kind}. {AS_ENVIRONMENT}")
    return given


class WithTools(Settings):
    tools: list[Code] = Field([], description="Typed, documented functions that the model may call, sync or async.")
    environment: Annotated[Any, AfterValidator(_each(_checked)), PlainSerializer(_each(recipe_value))] = Field(
        None, description="A class with `reset(**row)`, whose public methods are tools; or several, by name."
    )

    @field_validator("tools", mode="before")
    @classmethod
    def _tools_as_list(cls, given: Any) -> Any:
        given = [] if given is None else comma_separated(given)
        return list(map(_checked, given if isinstance(given, list | tuple) else [given]))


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


class Offer(NamedTuple):
    schemas: list[dict[str, Any]]  # Of the tools.
    reward: str | None  # The environment's name, if it gives one.
    takes_extra_info: bool


class Answer(NamedTuple):
    """What follows a reply. With no messages, the trajectory is over."""

    messages: Chat
    failed: Sequence[bool] = ()  # For each message, if they are the results of calls.


class Reply(str):
    """A reply's text, which can also be read as its message: environments are written for either."""

    message: Mapping[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


class Toolbox:
    """The code that a recipe names. Only the process that runs it makes any environment."""

    def __init__(self, given: WithTools, settings: TurnSettings) -> None:
        self.functions, self.settings, self.dispatcher = list(map(load, given.tools)), settings, Dispatcher()
        named = given.environment if isinstance(given.environment, dict) else {None: given.environment}
        self.factories: dict[str | None, Any] = {name: load(own) for name, own in named.items() if own is not None}
        code = {f"tools[{number}]": own for number, own in enumerate(given.tools)}
        code |= {f"environment.{name or ''}".rstrip("."): named[name] for name in self.factories}
        self.code = {f"{key}.function": code_fingerprint(own) for key, own in code.items()}
        self.running = threading.Semaphore(settings.tool_concurrency)
        self._told: set[tuple[str, type]] = set()

    def kind_of(self, row: Mapping[str, Any]) -> str | None:
        """The name of a row's environment, where there are several."""
        if None in self.factories or not self.factories:
            return None
        if (name := str(row.get("environment"))) not in self.factories:
            raise DataError(
                f"Its `environment` is {name!r:.40}, and not one of: {', '.join(map(str, self.factories))}."
            )
        return name

    def offers(self) -> dict[str | None, Offer]:
        """For each kind of row."""
        found = {}
        for kind, factory in (self.factories or {None: None}).items():
            with wrap_user_errors(f"Making the environment {name_of(factory)}"):
                environment = factory and factory()
            if factory and not callable(getattr(environment, "reset", None)):
                raise SettingsError(f"The environment {name_of(factory)} needs a method `reset(**row)`.")
            found[kind] = Offer(
                [_schema(name, tool) for name, tool in self.tools_of(environment).items()],
                type(environment).__name__ if hasattr(environment, "get_reward") else None,
                bool(factory and accepted(environment.reset, {"extra_info": None})),
            )
        return found

    def tools_of(self, environment: Any) -> dict[str, Callable[..., Any]]:
        hooks = ("reset", "get_reward", *["step"] * _takes_replies(environment))
        # Of the class, so that no property is evaluated.
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        methods = [getattr(environment, name) for name in names if not (name.startswith("_") or name in hooks)]
        tools: dict[str, Callable[..., Any]] = {}
        for tool in (*self.functions, *methods):
            if tools.setdefault(name_of(tool), tool) is not tool:
                raise SettingsError(f"Two tools are called {name_of(tool)}, so the model could not tell them apart.")
        return tools

    def tell_of(self, name: str, error: BaseException) -> None:
        """A model's mistake and a tool's own bug look alike from here, so each kind is told once."""
        if (name, type(error)) not in self._told:
            self._told.add((name, type(error)))
            reason = f"{type(error).__name__}: {summarize(error)}"
            log.warning("A call of %s failed, as the model is told and tool_errors counts. %s", name, reason)


class Episode:
    """One rollout's environment, and its calls. Each method is for a spawned thread."""

    def __init__(self, toolbox: Toolbox, row: Mapping[str, Any], number: int, offered: Sequence[str]) -> None:
        """`number` is the row's in the data, and `offered` are the tools that its prompt names."""
        self.toolbox, self._row, self._number, self._offered = toolbox, row, number, offered
        self._worker = Worker(toolbox.dispatcher, toolbox.settings.tool_timeout, not toolbox.settings.tool_threads)
        self.environment: Any = None

    def make(self) -> bool:
        """Returns whether its `reset` is async."""
        if factory := self.toolbox.factories.get(self.toolbox.kind_of(self._row)):
            with self._blamed(f"Making the environment {name_of(factory)}"):
                self.environment = self._worker.call(factory)
        return is_async(getattr(self.environment, "reset", None))

    def reset(self) -> str:
        """What the environment adds to the prompt's last message."""
        if self.environment is None:
            return ""
        routed = ["environment"] * (None not in self.toolbox.factories)
        row = {name: copy.deepcopy(cell) for name, cell in self._row.items() if name not in routed}
        with self._blamed(f"{name_of(self.environment)}.reset"):
            observation = self._worker.call(self.environment.reset, **accepted(self.environment.reset, row))
            return (
                "" if observation is None else str(read_chat([{"role": "user", "content": observation}])[0]["content"])
            )

    def answer(self, message: Mapping[str, Any]) -> Answer:
        if calls := message.get("tool_calls"):  # In their order, since one may depend on what another did.
            results, failed = zip(*map(self._result, calls), strict=True)
            return Answer(list(results), failed)
        if not _takes_replies(self.environment):
            return Answer([])
        reply = Reply(message["content"])
        reply.message = message
        with self._blamed(f"{name_of(self.environment)}.step"):
            said = self._worker.call(self.environment.step, reply)
            said = {"role": "user", "content": said} if isinstance(said, str) else said
            return Answer([] if said is None else read_chat([said] if isinstance(said, Mapping) else said))

    def reward(self) -> Any:
        if not hasattr(self.environment, "get_reward"):
            return None
        with self._blamed(f"{name_of(self.environment)}.get_reward"):
            return self._worker.call(self.environment.get_reward)

    def close(self) -> None:
        self._worker.close()

    def _result(self, call: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
        name, failed = call["function"]["name"], False
        try:
            if name not in self._offered:
                raise LookupError(f"Tool {name} not found.")
            with self.toolbox.running:
                text = _as_text(self._worker.call(self.toolbox.tools_of(self.environment)[name], **arguments_of(call)))
            text = hide(text, known_only=True)
        except (Exception, SystemExit) as error:
            self.toolbox.tell_of(name if name in self._offered else "an unknown tool", error)
            text, failed = str({"error": hide(str(error)) or type(error).__name__}), True  # As TRL words it.
        if WRONG_THREAD.search(text[:1000]) and self.toolbox.settings.tool_threads:  # It has caught that itself.
            raise CodeError(f"The tool {name} says: {text:.300}. {IN_MAIN_THREAD}")
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": text}, failed

    @contextmanager
    def _blamed(self, who: str) -> Iterator[None]:
        with self.toolbox.running, wrap_user_errors(f"On row {self._number}, {who}"):
            try:
                yield
            except BadChat as error:
                raise CodeError(f"On row {self._number}, {who} gave no text or messages: {error}.") from None


def refuse_unserved(row: Mapping[str, Any]) -> None:
    """Where no `reset` takes `extra_info`, in which verl's rows hold what its tools must be given."""
    extra = row.get("extra_info")
    for key in ("tools_kwargs", "interaction_kwargs"):
        if isinstance(extra, Mapping) and extra.get(key):
            ignoring = "To train without it, set data.unused=extra_info."
            raise DataError(f"verl's extra_info.{key} would reach no tool. {AS_ENVIRONMENT} {ignoring}")


def _takes_replies(environment: Any) -> bool:
    """A `step` that takes nothing, or documents arguments of its own, is a tool, as it is in TRL."""
    if not callable(step := getattr(environment, "step", None)):
        return False
    names = list(inspect.signature(step).parameters)
    return names == ["message"] or bool(names and "Args:" not in (inspect.getdoc(step) or ""))


def _schema(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return tool_schema(tool)
    except BadChat as error:
        hint = " A method that is no tool must begin with `_`." * inspect.ismethod(tool)
        raise SettingsError(f"{name}: {str(error).rstrip('.')}.{hint}") from None


def _as_text(result: Any) -> str:
    if isinstance(result, list) and result and all(isinstance(part, Mapping) for part in result):
        kinds = {str(part.get("type")) for part in result}
        if kinds & {"image", "audio", "video"}:
            raise TypeError("only text can be given to the model")
        if kinds == {"text"}:
            return "".join(part["text"] for part in result)
    return str(result)
