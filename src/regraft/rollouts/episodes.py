"""The workers that hold users' tools and environments, and one rollout's use of one."""

import copy
import os
import random
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from regraft.core.calling import CallTimeout, is_async
from regraft.core.errors import CodeError, DataError
from regraft.core.progress import log
from regraft.core.shared_state import find_shared_state
from regraft.core.tokens import Chat
from regraft.core.user_code import load, name_of
from regraft.core.workers import Proxy, Worker, WorkerDied
from regraft.generation.sampling import Seed
from regraft.rollouts.settings import DEFAULT_CONCURRENCY, TurnSettings, WithTools
from regraft.rollouts.tools import EnvironmentSpec, ToolHost, failed_call

T = TypeVar("T")


class Observation(NamedTuple):
    """What follows a reply: tools' results, or an environment's messages. With none, the trajectory is over."""

    messages: Chat
    failed: Sequence[bool] = ()  # For tools' results, whether each call failed.


class Toolbox:
    """The tools and environments that a recipe names. Only the main process runs them.

    Each environment has a worker to itself. Without environments, the rollouts share as many as may run at once.
    """

    def __init__(self, code: WithTools, settings: TurnSettings) -> None:
        self.functions, self.timeout = list(map(load, code.tools)), settings.tool_timeout
        self.factories = {name: load(spec) for name, spec in code.environments.items()}
        self.concurrency = settings.tool_concurrency or DEFAULT_CONCURRENCY
        self._in_workers = self.concurrency > 1
        if not settings.tool_concurrency and (state := find_shared_state([*self.functions, *self.factories.values()])):
            log.info("The tools keep state in `%s`, so they run in this process. See rollout.tool_concurrency.", state)
            self._in_workers = False
            if self.factories or not all(map(is_async, self.functions)):  # Coroutines can share the event loop.
                self.concurrency = 1
        self._workers: dict[tuple[str | None, int], Worker] = {}  # By the environment's name and a number.
        self._threads = ThreadPoolExecutor(self.concurrency)  # Each waits for a worker, or for the event loop.
        self._warned: set[tuple[str, str]] = set()
        weakref.finalize(self, _close_workers, self._workers, os.getpid())

    def environment_name(self, row: Mapping[str, Any]) -> str | None:
        """The name of the environment that a row picks, or None if the environments have no names."""
        if None in self.factories or not self.factories:
            return None
        if (name := str(row.get("environment"))) not in self.factories:
            names = ", ".join(map(str, self.factories))
            raise DataError(f"Its `environment` is {name!r:.40}, and not one of: {names}.")
        return name

    def inspect_environments(self) -> dict[str | None, EnvironmentSpec]:
        """The instance that is inspected serves the first rollout."""
        if not self.factories:
            return {None: ToolHost(self.functions, None, self.timeout).inspect()}
        try:
            return {name: self.worker(name, 0).run(ToolHost.inspect) for name in self.factories}
        except WorkerDied as error:
            raise CodeError(f"Making the environment failed: {error}.") from None

    def worker(self, environment: str | None, number: int) -> Worker:
        key = environment, number if self.factories else number % self.concurrency
        if key not in self._workers:
            host = ToolHost(self.functions, self.factories.get(environment), self.timeout)
            self._workers[key] = Worker(host, self._in_workers)
        return self._workers[key]

    def submit(self, work: Callable[..., T], *args: Any) -> Future[T]:
        if self.concurrency > 1:
            return self._threads.submit(work, *args)
        future: Future[T] = Future()
        future.set_result(work(*args))
        return future

    def warn_once(self, name: str, kind: str, reason: str) -> None:
        """Log each kind of error once, since a model's mistake and a bug in the tool look alike from here."""
        if (name, kind) not in self._warned:
            self._warned.add((name, kind))
            log.warning("A call of %s failed, as the model is told and tool_errors counts. %s: %s", name, kind, reason)

    def close(self) -> None:
        _close_workers(self._workers, os.getpid())


class Episode:
    """One rollout's environment and tool calls. Give its methods to `Toolbox.submit`."""

    def __init__(self, toolbox: Toolbox, worker: Worker, row_number: int, tool_names: Sequence[str]) -> None:
        """`tool_names` are the tools that its prompt offers."""
        self.toolbox, self.worker, self._row_number, self._tool_names = toolbox, worker, row_number, tool_names
        self.failure: str | None = None  # Why it cannot go on, if its environment hung or crashed.
        self.is_cancelled = False

    @property
    def environment(self) -> Any:
        host = self.worker.target
        if not (self.worker.forked and host.factory):
            return host.environment
        return Proxy(self.worker, 0, host.timeout, host.factory if isinstance(host.factory, type) else None)

    def reset(self, row: Mapping[str, Any], seed: Seed) -> Chat | dict[str, Any]:
        row = {name: cell for name, cell in row.items() if name != "environment" or None in self.toolbox.factories}
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            self.worker.run(ToolHost.create)
            return self._run(ToolHost.reset, copy.deepcopy(row), self._row_number, seed)
        except (CallTimeout, WorkerDied) as error:
            self._fail("reset", error)
            return {"role": "user", "content": ""}
        finally:
            if not self.worker.forked:  # It has seeded this process's generators.
                random.setstate(python_state)
                np.random.set_state(numpy_state)

    def step(self, message: Mapping[str, Any]) -> Observation:
        if calls := message.get("tool_calls"):  # In order, since one may depend on what another did.
            results = [self._call_tool(call) for call in calls if not self.failure]
            return Observation([] if self.failure else [result for result, _ in results], [bad for _, bad in results])
        return Observation(self._run_hook(ToolHost.step, message) or [])

    def reward(self) -> Any:
        return self._run_hook(ToolHost.get_reward)

    def release(self) -> None:
        if self.toolbox.factories:
            _release(self.worker)

    def _call_tool(self, call: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
        """Call the tool. Returns the result's message, and whether the call failed."""
        name = call["function"]["name"]
        if name not in self._tool_names:
            result = failed_call(LookupError(f"Tool {name} not found."))
        else:
            try:
                result = self._run(ToolHost.call_tool, call)
            except (CallTimeout, WorkerDied) as error:
                result = failed_call(error)
                if self.toolbox.factories:  # The environment went with its process.
                    self._fail(name, error)
        if result.error and not (self.failure or self.is_cancelled):
            self.toolbox.warn_once(name if name in self._tool_names else "an unknown tool", *result.error)
        return result.message | {"role": "tool", "name": name, "tool_call_id": call["id"]}, bool(result.error)

    def _run_hook(self, method: Callable[..., T], *args: Any) -> T | None:
        try:
            if self.toolbox.factories and not self.failure:
                return self._run(method, *args, self._row_number)
        except (CallTimeout, WorkerDied) as error:
            self._fail(method.__name__, error)
        return None

    def _run(self, method: Callable[..., T], *args: Any) -> T:
        if self.is_cancelled:
            raise WorkerDied("the step has ended")
        return self.worker.run(method, *args, timeout=self.toolbox.timeout)

    def _fail(self, method: str, error: Exception) -> None:
        self.failure = f"{name_of(self.worker.target.factory)}.{method} failed: {error}"


def _release(worker: Worker) -> None:
    """A `close` that fails has cost no result, so it stops nothing."""
    try:
        if worker.pid or not worker.forked:
            worker.run(ToolHost.release, timeout=worker.target.timeout)
    except (CodeError, CallTimeout, WorkerDied) as error:
        log.warning("An environment was not closed: %s", error)


def _close_workers(workers: dict[Any, Worker], owner: int) -> None:
    while workers and os.getpid() == owner:
        _, worker = workers.popitem()
        if worker.target.factory:
            _release(worker)
        worker.stop()
