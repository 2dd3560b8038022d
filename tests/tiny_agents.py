"""A tiny policy that has learned to call one tool, and what it calls."""

import asyncio
import json
from contextlib import closing
from pathlib import Path

from transformers import AutoModelForCausalLM

import regraft
from regraft.data.chats import tool_schema
from regraft.data.shapes.prompts import PromptRow
from regraft.rollouts.agent import Agent
from regraft.rollouts.settings import AgentSettings, WithTools

import tiny
from runs import train

ROWS = [{"prompt": tiny.chat(animal), "goal": 2 + i % 3} for i, animal in enumerate(tiny.ANIMALS)]


def add(n: int) -> int:
    """Adds.

    Args:
        n: It.
    """
    return n + 1


def like_add(function):
    """Gives a function the name and the schema that the policy knows."""
    function.__name__, function.__doc__, function.__annotations__ = "add", add.__doc__, dict(add.__annotations__)
    return function


class Counter:
    def reset(self, goal):
        self.goal, self.total, self.said = goal, 0, []

    @like_add
    async def add(self, n):
        await asyncio.sleep(0)
        self.total += n
        return self.total

    def step(self, message):
        self.said.append(message["content"])
        return "cat" if self.total < self.goal else None

    def get_reward(self):
        return float(self.total == self.goal)


def calling(n):
    return {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"n": n}}]}


def caller(backbone, folder):
    """Its folder. It adds 1 or 2, once or twice, and then says good or bad."""
    rows = []
    for i in range(64):
        chat = [*tiny.chat(tiny.ANIMALS[i % 8]), calling(1 + i // 8 % 2), {"role": "tool", "content": str(1 + i % 5)}]
        if i // 16 % 2:
            chat += [calling(1 + i % 2), {"role": "tool", "content": str(2 + i % 3)}]
        chat += [{"role": "assistant", "content": ["good", "bad"][i // 32]}]
        if i % 3 == 0:
            chat += [*tiny.chat("cat"), calling(1 + i % 2), {"role": "tool", "content": "3"}, chat[-1]]
        rows.append({"messages": chat, "tools": [tool_schema(add)]})
    base = backbone("llama", auto=AutoModelForCausalLM, max_position_embeddings=1024)
    settings = {"batch_size": 4, "max_steps": 160, "learning_rate": 2e-2}
    regraft.train(task="sft", model=base, data={"train": rows}, output=folder, train=settings, device="cpu")
    return str(folder / "model")


def samples(run="run"):
    return [json.loads(line) for line in Path(run, "samples.jsonl").read_text().splitlines()]


SHORT = {"rollout__max_new_tokens": 80, "rollout__max_turns": 4, "rollout__samples": 4, "train__batch_size": 2}


def good(completions):
    return [float(messages[-1]["content"] == "good") for messages in completions]


def run(folder, output="run", task="grpo", rows=ROWS, **settings):
    defaults = {"train__max_steps": 2} | ({} if "environment" in settings else {"tools": [add], "rewards": [good]})
    return train(folder, rows, output, task, **SHORT | defaults | settings)


def sample(policy, count=8, rollout=None, **code):
    settings = AgentSettings(**{"temperature": 1, "max_new_tokens": 80, "max_turns": 4} | (rollout or {}))
    prompts = [(i, PromptRow(ROWS[i % 2]["prompt"], None, ROWS[i % 2])) for i in range(count)]
    with closing(Agent(policy, WithTools(**code), settings)) as agent:
        return agent.sample(prompts, [(i,) for i in range(count)])


def results_of(trajectories):
    return [
        message["content"]
        for trajectory in trajectories
        for message in trajectory.messages
        if message["role"] == "tool"
    ]


def note(value, file="notes"):
    """Leaves a line that any process can read."""
    with Path(file).open("a") as opened:
        opened.write(f"{value}\n")


def notes(file="notes"):
    return Path(file).read_text().splitlines() if Path(file).exists() else []
