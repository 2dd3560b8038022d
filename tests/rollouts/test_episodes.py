"""Users' tools and environments in their workers: each call runs once, and a stuck one costs only itself."""

import asyncio
import atexit
import os
import re
import signal
import sqlite3
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

import numpy as np
import psutil
import pytest

import regraft
from regraft.core import workers
from regraft.rollouts.episodes import Toolbox
from regraft.rollouts.settings import TurnSettings, WithTools

import tiny
from tiny_agents import ROWS, Counter, add, like_add, note, notes, results_of, run, sample, samples


def is_first():
    try:
        Path("first").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def workers_are_gone():
    return not any(psutil.pid_exists(int(pid)) for pid in notes("pids"))


def test_no_sample_waits_for_anothers_slow_tool(caller):
    @like_add
    def slow_at_first(n):
        note(n)
        if is_first():
            wait_for(lambda: len(notes()) >= 10)  # More than one for each sample, so some have gone on.
        return n + 1

    policy = regraft.load(caller)
    rollouts = sample(policy, rollout={"patience": 0.01}, tools=[slow_at_first])
    assert [trajectory.ids for trajectory in rollouts] == [trajectory.ids for trajectory in sample(policy, tools=[add])]


@pytest.mark.parametrize("limit", [1, 3])
def test_as_many_tools_run_at_once_as_tool_concurrency_allows(caller, limit):
    @like_add
    def crowded(n):
        note(1)
        wait_for(lambda: notes().count("1") >= limit)
        time.sleep(0.02)  # So that any call beyond the limit would overlap.
        note(-1)
        return n + 1

    sample(regraft.load(caller), 8, {"tool_concurrency": limit, "max_turns": 2, "patience": 0}, tools=[crowded])
    assert max(accumulate(map(int, notes()))) == limit < len(notes()) / 2


def spin(n):
    while True:
        n += 1


async def sleep(n):
    await asyncio.sleep(1000)


class Late(BaseException):
    pass


def late(n):
    raise Late("by far")


async def leave(n):
    sys.exit(3)


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        (lambda n: 1 / 0, "{'error': 'division by zero'}"),
        (lambda n: sys.exit("enough"), "{'error': 'enough'}"),
        (leave, "SystemExit: 3"),
        (late, "by far"),
        (spin, "no answer within 0.2 seconds"),
        (sleep, "no answer within 0.2 seconds"),
        (lambda n: "</s>\ud800" * 10**6, "{'error': '5,000,000 characters are too many'}"),
        (lambda n: {}["x" * 10**6], "characters are too many"),
        (lambda n: [{"type": "image", "image": object()}], "image must be"),
    ],
)
def test_a_tool_that_fails_gives_the_model_a_bounded_error_and_is_counted(caller, caplog, tool, expected):
    policy = regraft.load(caller)
    timeout = 0.2 if tool in (spin, sleep) else 60  # Searching a megabyte of error for secrets takes time too.
    rollouts = sample(
        policy, 4, {"tool_timeout": timeout, "max_tool_tokens": 40, "max_turns": 2}, tools=[like_add(tool)]
    )
    results = results_of(rollouts)
    assert len(results) >= 3 and all(expected in text and len(text) < 200 for text in results)
    assert (
        sum(trajectory.tool_errors for trajectory in rollouts)
        == sum(trajectory.tool_calls for trajectory in rollouts)
        == len(results)
    )
    assert all(
        trajectory.turns[-1].prompt.ids.count(0) == len(trajectory.turns) - 1 for trajectory in rollouts
    )  # Text stays text.
    assert 1 <= caplog.text.count("A call of add failed") <= 2


def backtrack():
    re.match(r"(a+)+$", "a" * 60 + "b")


def count_in_c():
    sum(range(10**15))


def query_for_ever():
    sqlite3.connect(":memory:").execute(
        "with recursive n(i) as (select 1 union all select i from n) select count(*) from n"
    )


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("get_stuck", [backtrack, count_in_c, query_for_ever, crash])
@pytest.mark.thinned(3)
def test_a_stuck_call_costs_one_error(caller, monkeypatch, get_stuck, is_async):
    monkeypatch.setattr(workers, "SECONDS_TO_STOP", 0.5)

    def sticky(n):
        note(os.getpid(), "pids")
        get_stuck() if is_first() else time.sleep(0.05)
        return n + 1

    async def in_a_loop(n):
        return sticky(n)

    tool = like_add(in_a_loop if is_async else sticky)
    rollouts = sample(regraft.load(caller), 6, {"tool_timeout": 1, "tool_concurrency": 2}, tools=[tool])
    assert sum(trajectory.tool_errors for trajectory in rollouts) == 1 and workers_are_gone()
    assert sum(trajectory.tool_calls for trajectory in rollouts) == len(notes("pids")) >= 5


@pytest.mark.parametrize(("get_stuck", "is_lost"), [(backtrack, False), (count_in_c, True)])
def test_an_environment_outlives_a_call_that_can_be_interrupted(caller, monkeypatch, get_stuck, is_lost):
    monkeypatch.setattr(workers, "SECONDS_TO_STOP", 1)

    class Sticky(Counter):
        @like_add
        def add(self, n):
            return get_stuck() if is_first() else n

    def goal(environments):
        return [game.goal for game in environments]

    _, steps = run(caller, environment=Sticky, rewards=[goal], rollout__tool_timeout=1, rollout__max_turns=2)
    assert [(step["tool_errors"], step["failed"], step["unscored"]) for step in steps] == [
        (1 / 8, is_lost / 8, is_lost / 8),
        (0, 0, 0),
    ]


def test_a_result_may_quote_any_error(caller):
    quoting = like_add(lambda n: "RuntimeError: There is no current event loop")
    assert set(results_of(sample(regraft.load(caller), 4, tools=[quoting]))) == {quoting(0)}


def test_code_that_is_tied_to_a_thread_runs_as_it_does_in_trl(caller):
    database = sqlite3.connect(":memory:")

    @like_add
    def with_an_alarm(n):
        note(n)
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return n + 1

    class Stored:
        def reset(self, **row):
            self.database = sqlite3.connect(":memory:")

        @like_add
        def add(self, n):
            return self.database.execute("select ? + 1", [n]).fetchone()[0]

    policy, shared = regraft.load(caller), like_add(lambda n: database.execute("select ? + 1", [n]).fetchone()[0])
    expected = results_of(sample(policy, 4, tools=[add]))
    for code in ({"tools": [with_an_alarm]}, {"tools": [shared]}, {"environment": Stored}):
        assert results_of(sample(policy, 4, **code)) == expected != []
    assert len(notes()) == len(expected)


def test_workers_draw_different_numbers(caller):
    results = results_of(
        sample(regraft.load(caller), 4, {"max_turns": 2}, tools=[like_add(lambda n: np.random.rand())])
    )
    assert len(set(results)) == len(results) >= 3


def test_tools_that_keep_state_share_it_with_the_rewards_and_can_still_be_interrupted(caller):
    calls = []

    @like_add
    def counting(n):
        calls.append(n)
        return backtrack() if len(calls) == 1 else n

    def total(completions):
        return [len(calls)] * len(completions)

    _, [step] = run(caller, tools=[counting], rewards=[total], train__max_steps=1, rollout__tool_timeout=0.3)
    assert step["reward"] == 8 * step["tool_calls"] > 8 * step["tool_errors"] == 1


def test_async_tools_that_keep_state_share_the_event_loop(caller):
    limit, changes = asyncio.Semaphore(2), []

    @like_add
    async def limited(n):
        async with limit:
            changes.append(1)
            while changes.count(1) < 2:
                await asyncio.sleep(0.01)
            changes.append(-1)
        return n

    rollouts = sample(regraft.load(caller), 6, {"max_turns": 2, "tool_timeout": 10}, tools=[limited])
    assert max(accumulate(changes)) == 2 and not any(trajectory.tool_errors for trajectory in rollouts)


@pytest.mark.parametrize("concurrency", [None, 2])
def test_rewards_use_the_instances_in_their_workers(caller, concurrency):
    class Stored:
        def reset(self, goal):
            self.goal, self.database = goal, sqlite3.connect(":memory:")

        async def double(self) -> int:
            """Doubles."""
            return 2 * self.goal

    def queried(environments, goal):
        assert all(isinstance(game, Stored) and not hasattr(game, "other") for game in environments)
        sums = [sum(n for (n,) in game.database.execute("select ? + 1", [game.goal])) for game in environments]
        return np.subtract(sums, goal)

    async def awaited(environments, goal):
        return np.divide([await game.double() for game in environments], goal)

    rewards = [{"function": queried, "concurrency": concurrency}, awaited]
    _, [step] = run(caller, environment=Stored, rewards=rewards, train__max_steps=1, rollout__max_new_tokens=2)
    assert (step["reward/queried"], step["reward/awaited"]) == (1, 2)


class Session:
    def __init__(self):
        note(1)
        note(os.getpid(), "pids")

    def reset(self):
        self.is_open = True


class ClosedSession(Session):
    async def close(self):
        self.is_open = False
        note(-1)


@pytest.mark.parametrize("concurrency", [None, 1])
@pytest.mark.parametrize("environment", [ClosedSession, Session])
@pytest.mark.thinned(3)
def test_an_environment_is_closed_after_its_rewards_or_else_reused(caller, environment, concurrency):
    def is_open(environments):
        return [session.is_open for session in environments]

    settings = {"data__eval": ROWS * 2, "rollout__max_new_tokens": 2, "rollout__tool_concurrency": concurrency}
    _, steps = run(caller, environment=environment, rewards=[is_open], **settings)
    sessions = list(accumulate(map(int, notes())))
    assert [step["reward"] for step in steps] == [1, 1] and max(sessions) == 8
    assert (sessions[-1], notes().count("1")) == ((0, 16 + 2 * 16) if environment is ClosedSession else (8, 8))
    assert concurrency or workers_are_gone()


def test_a_worker_cleans_up_at_the_end(caller):
    class Scratch:
        def reset(self):
            self.folder = tempfile.TemporaryDirectory(dir=Path.cwd())
            note(self.folder.name)
            atexit.register(note, os.getpid(), "pids")

    sample(regraft.load(caller), 2, {"max_new_tokens": 1}, environment=Scratch)
    assert len(notes()) == len(notes("pids")) == 2 and not any(Path(folder).exists() for folder in notes())


def test_which_methods_are_tools():
    class Echo(ClosedSession):
        def step(self, message: str) -> str:
            """Echoes.

            Args:
                message: What to say.
            """

    class House(Session):
        def step(self, message: str) -> str | None:
            """Answers.

            Args:
                message: The reply.
            """

        def close(self, door: str):
            """Closes.

            Args:
                door: Which.
            """

    specs = Toolbox(WithTools(environment={"a": Echo, "b": House}), TurnSettings()).inspect_environments()
    assert [[tool["function"]["name"] for tool in spec.schemas] for spec in specs.values()] == [["step"], ["close"]]


def test_messages_from_reset_are_the_prompt_and_keep_the_tools(caller):
    class Asking(Counter):
        def reset(self, goal):
            super().reset(goal)
            return tiny.chat("owl", "good", "dog")

    _, [step] = run(caller, rows=[{"goal": 2}] * 2, environment=Asking, train__max_steps=1)
    assert samples()[0]["prompt"][-1] == {"role": "user", "content": "dog"} and len(samples()[0]["prompt"]) == 3
    [trajectory] = sample(policy := regraft.load(caller), 1, environment=Asking)
    assert "Adds." in policy.backbone.tokenizer.decode(trajectory.turns[0].prompt.ids) and step["failed"] == 0
