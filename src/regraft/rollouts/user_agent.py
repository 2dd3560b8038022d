"""Runs a user's agent once for each rollout, and samples the calls that it makes. Each call is a turn."""

import copy
import os
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import xxhash

from regraft.core.calling import accepted_kwargs, call, spawn_thread
from regraft.core.errors import CodeError, DataError, summarize
from regraft.core.progress import log
from regraft.core.shared_state import find_shared_state
from regraft.core.tokens import Dialogue, Tokens
from regraft.core.user_code import name_of, wrap_user_errors
from regraft.core.workers import Worker
from regraft.data.chats import template_inputs_of
from regraft.data.dialogues import as_chat
from regraft.generation.policy import Completion, Policy
from regraft.generation.sampler import SampleFuture, Sampler
from regraft.generation.sampling import Sample, Seed
from regraft.generation.settings import Decoding
from regraft.rollouts.media import opened
from regraft.rollouts.recorder import Recorder
from regraft.rollouts.settings import AGENT_REWARD, AGENT_TURNS, DEFAULT_CONCURRENCY, AgentSettings
from regraft.rollouts.tools import seed_generators
from regraft.rollouts.trajectories import Trajectory, add_turn
from regraft.serve.routes.completion_requests import SamplingBody
from regraft.serve.routes.completion_responses import Ticket


class Call(NamedTuple):
    """What every process needs to sample the choices of one request."""

    number: int
    rollout: int
    prompts: list[Tokens]
    decoding: Decoding
    seeds: list[Seed]
    top_logprobs: int
    stop_tokens: list[int]
    grammars: list[str | None]


@dataclass(eq=False)
class Session:
    """A rollout whose agent is running."""

    index: int
    trajectory: Trajectory
    seed: Seed
    worker: Worker
    url: str = ""
    open_calls: int = 0
    idle_since: float = field(default_factory=time.monotonic)  # When it began, or got its latest reply.
    prompts_seen: Counter[int] = field(default_factory=Counter)  # By a prompt's hash, how often it was sampled.


class UserAgent:
    """Every process samples. Only the main one has the server, and the workers in which the agents run."""

    def __init__(self, policy: Policy, function: Callable[..., Any], settings: AgentSettings) -> None:
        self.policy, self.function, self.settings = policy, function, settings.with_defaults({"max_turns": AGENT_TURNS})
        self._recorder: Recorder | None = None
        self._idle_workers: list[Worker] = []
        self._state = find_shared_state([function])  # Such as a client with its rollout's key.
        if self._state:
            log.warning(
                "Each rollout of the agent starts from its own copy of `%s`, and shares no change.", self._state
            )

    def run(self, sampler: Sampler, trajectories: list[Trajectory], seeds: Sequence[Seed]) -> list[Trajectory]:
        policy, world = self.policy, self.policy.world
        if world.is_main and not self._recorder:
            self._recorder = Recorder(policy, self.settings)
        sessions = Sessions(self, self._recorder, trajectories, seeds)
        sampling: dict[int, list[SampleFuture]] = {}  # By the call's number.
        samples: dict[int, list[Sample]] = {}
        try:
            with policy.inference(), sampler:
                while True:
                    calls, ended, is_over = world.on_main(partial(sessions.advance, samples, not sampling))
                    if is_over:
                        return world.on_main(lambda: trajectories)
                    for index in ended:
                        sampler.end_conversation(index)
                    sampling |= {new.number: self._submit(sampler, new) for new in calls}
                    sampler.step()
                    done = [number for number, futures in sampling.items() if all(f.done() for f in futures)]
                    samples = {number: [future.result() for future in sampling.pop(number)] for number in done}
        finally:
            sessions.stop()

    def take_worker(self) -> Worker:
        return self._idle_workers.pop() if self._idle_workers else Worker(self.function)

    def return_worker(self, worker: Worker) -> None:
        if self._state:
            worker.stop()
        else:
            self._idle_workers.append(worker)

    def close(self) -> None:
        while self._idle_workers:
            self._idle_workers.pop().stop()
        if self._recorder:
            self._recorder.close()
        self._recorder = None

    def _submit(self, sampler: Sampler, new: Call) -> list[SampleFuture]:
        requests = self.policy.requests(
            new.prompts, new.decoding, new.seeds, new.top_logprobs, new.stop_tokens, grammars=new.grammars
        )
        for request in requests:
            request.conversation = new.rollout  # It starts from as much of the last call's KV cache as it shares.
        return list(map(sampler.submit, requests))


class Sessions:
    """The main process's side of one batch. Other threads only put events into its queue."""

    def __init__(
        self, agent: UserAgent, recorder: Recorder | None, trajectories: list[Trajectory], seeds: Sequence[Seed]
    ) -> None:
        self.agent, self.policy, self.settings, self._recorder = agent, agent.policy, agent.settings, recorder
        self._waiting = deque(enumerate(zip(trajectories, seeds, strict=True)))
        self._running: list[Session] = []
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._tickets: dict[int, tuple[Session, Ticket]] = {}  # By the call's number.
        self._numbers, self._patience_left = count(), self.settings.patience
        self._new_calls: list[Call] = []
        self._ended: list[int] = []

    @property
    def recorder(self) -> Recorder:
        assert self._recorder is not None
        return self._recorder

    def advance(self, samples: dict[int, list[Sample]], is_idle: bool) -> tuple[list[Call], list[int], bool]:
        """Answer the calls that are sampled. Return the new calls, the rollouts that have ended, and whether all have.

        While the patience lasts it waits for every agent's next call, so that the batches do not depend on timing.
        An idle sampler waits as long as calls keep coming, since those that start together share their prefill.
        """
        for number, choices in samples.items():
            self._answer(*self._tickets.pop(number), choices)
        patience = max(self.settings.patience, 0.01) if is_idle else self._patience_left
        deadline = time.monotonic() + patience
        while True:
            while self._waiting and len(self._running) < (self.settings.tool_concurrency or DEFAULT_CONCURRENCY):
                self._start()
            progress = len(self._new_calls) + len(self._ended)
            is_working = any(not session.open_calls for session in self._running)
            self._handle_events(deadline - time.monotonic() if is_working else 0)
            if len(self._new_calls) + len(self._ended) > progress:
                deadline = time.monotonic() + patience if is_idle else deadline
            elif not is_working or time.monotonic() >= deadline:
                break
        if not is_idle:
            self._patience_left = max(deadline - time.monotonic(), 0)
        for session in list(self._running):
            if not session.open_calls and time.monotonic() - session.idle_since > self.settings.tool_timeout:
                session.worker.kill()
                problem = f"neither called nor returned for {self.settings.tool_timeout:g} seconds"
                self._end(session, None, f"the agent {problem} (rollout.tool_timeout)")
        calls, ended, self._new_calls, self._ended = self._new_calls, self._ended, [], []
        return sorted(calls, key=lambda new: new.rollout), ended, not (self._running or self._waiting)

    def stop(self) -> None:
        for session in self._running:
            self.recorder.revoke(session.url)
            session.worker.kill()

    def _handle_events(self, timeout: float) -> None:
        """Wait for one, and take those that are queued behind it."""
        try:
            first = self._events.get(timeout=max(timeout, 0))
        except Empty:
            return
        for event in [first, *(self._events.get() for _ in range(self._events.qsize()))]:
            event()

    def _start(self) -> None:
        index, (trajectory, seed) = self._waiting.popleft()
        session, trajectory.messages = Session(index, trajectory, seed, self.agent.take_worker()), []
        self._running.append(session)
        session.url, key = self.recorder.open(lambda ticket: self._events.put(partial(self._accept, session, ticket)))
        row = {**copy.deepcopy(trajectory.columns), "base_url": session.url, "api_key": key}

        def run() -> None:
            reward, failure = None, None
            try:
                reward = session.worker.run(_run_agent, row, seed)
            except Exception as error:
                failure = str(error) if isinstance(error, CodeError) else f"the agent failed: {summarize(error)}"
            self._events.put(partial(self._end, session, reward, failure))

        spawn_thread(run)

    def _accept(self, session: Session, ticket: Ticket) -> None:
        try:
            if session not in self._running:
                raise DataError("The rollout has ended.")
            if not isinstance(ticket.body, SamplingBody) or getattr(ticket.body, "echo", False):
                raise DataError("A rollout cannot transcribe, or echo its prompt.")
            limit = self.settings.max_turns
            if session.prompts_seen.total() + ticket.body.n > limit:
                raise DataError(f"The rollout has had its {limit} replies. See rollout.max_turns.")
            self.recorder.routes.start(ticket)
        except Exception as error:  # The agent is told, as by any server.
            return ticket.send(error)
        if not ticket.rows:  # It needed no sample.
            return None
        # A seed comes from the prompt, so that it does not depend on the order in which branches arrive.
        for row in ticket.rows:
            digest = xxhash.xxh3_64_intdigest(repr(row.prompt.key).encode())
            row.seed = (*session.seed, digest, session.prompts_seen[digest])
            session.prompts_seen[digest] += 1
        number, rows, body = next(self._numbers), ticket.rows, ticket.body
        self._tickets[number], session.open_calls = (session, ticket), session.open_calls + 1
        prompts, seeds = [row.prompt for row in rows], [row.seed for row in rows]
        options = rows[0].params.top_logprobs, body.stop_token_ids, [row.grammar for row in rows]
        self._new_calls.append(
            Call(number, session.index, prompts, self.recorder.routes.decoding(body), seeds, *options)
        )
        return None

    def _answer(self, session: Session, ticket: Ticket, choices: list[Sample]) -> None:
        """A reply that the agent no longer waits for had no part in its reward, so it is not recorded."""
        session.open_calls, session.idle_since = session.open_calls - 1, time.monotonic()
        if ticket.is_cancelled or session not in self._running:
            ticket.send(DataError("The rollout has ended."))
            return
        stops = self.recorder.routes.decoding(ticket.body).stop
        for number, (row, sample) in enumerate(zip(ticket.rows, choices, strict=True)):
            row.replay(sample)
            prompt = ticket.prompts[number // ticket.body.n]
            if isinstance(prompt, list) and isinstance(prompt[0], int):
                prompt = self.policy.backbone.tokenizer.decode(prompt)
            self._record(session.trajectory, prompt, self.policy.completion(prompt, row.prompt, sample, stops))

    def _record(self, trajectory: Trajectory, prompt: Dialogue, turn: Completion) -> None:
        """Rewards see the first call's prompt, and then the latest chat that goes on from it, or else each reply."""
        chat = as_chat(prompt, "user")
        if not trajectory.turns:
            trajectory.prompt = chat
        add_turn(self.policy, self.settings, trajectory, turn, prompt)
        is_text, start = isinstance(prompt, str), len(trajectory.prompt)
        reply: dict[str, Any] = {"role": "assistant", "content": turn.text}
        if not is_text:
            reply = self.policy.reader.message(chat, turn.text, bool(template_inputs_of(chat).get("tools")))
        trajectory.number_calls(reply)
        trajectory.tool_calls += len(reply.get("tool_calls", ()))
        earlier = chat[start:] if chat[:start] == trajectory.prompt else trajectory.messages or []
        trajectory.messages = [*earlier, reply]

    def _end(self, session: Session, reward: Any, failure: str | None) -> None:
        if session not in self._running:  # It has been killed.
            return
        self._running.remove(session)
        self._ended.append(session.index)
        self.recorder.revoke(session.url)
        if session.worker.pid:
            self.agent.return_worker(session.worker)
        trajectory = session.trajectory
        trajectory.environment_rewards = {AGENT_REWARD: reward}
        trajectory.failed = failure or (None if trajectory.turns else "the agent made no call to its `base_url`")


def _run_agent(function: Callable[..., Any], row: Mapping[str, Any], seed: Seed) -> Any:
    seed_generators(seed)
    for value in getattr(getattr(function, "func", function), "__globals__", {}).values():
        if isinstance(value, random.Random | np.random.RandomState):  # Or every worker's copy would draw the same.
            value.seed(random.getrandbits(32))
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(random.getrandbits(32)).state
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if bypassed != "*" and "127.0.0.1" not in bypassed:  # Or its client would send the calls to any HTTP_PROXY.
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{bypassed},127.0.0.1".lstrip(",")
    with wrap_user_errors(f"the agent {name_of(function)}"):
        return call(partial(function, **opened(accepted_kwargs(function, dict(row)))), None)
