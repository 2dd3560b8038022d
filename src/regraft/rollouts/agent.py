"""Samples trajectories: the policy replies, tools or an environment answer, and it continues from the same ids."""

import random
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from regraft.core.errors import CodeError, DataError, SettingsError
from regraft.core.media import MEDIA, NOUNS, NoMediaError, media_of
from regraft.core.tokens import Chat, Dialogue, Tokens
from regraft.data.chats import append_answer, ends_in_prefill, template_inputs_of, with_template_inputs
from regraft.data.dialogues import as_chat
from regraft.data.media.chats import content_parts, text_of, with_content
from regraft.data.shapes.prompts import PromptRow, sampling_prompt
from regraft.generation.policy import Completion, Policy
from regraft.generation.remote import NO_MEDIA, RemoteSampler
from regraft.generation.sampler import Sampler
from regraft.generation.sampling import Sample, SampleRequest
from regraft.generation.sampling import Seed as Seed
from regraft.generation.settings import Decoding
from regraft.inputs.chat_template import DUMMY_CALL_TURN, DUMMY_QUESTION, DUMMY_RESULT, TEMPLATE_HINT
from regraft.inputs.tokenizer import plain_ids
from regraft.rollouts.tools import EnvironmentSpec, Episode, Observation, Toolbox, TurnSettings, WithTools
from regraft.rollouts.trajectories import Trajectory
from regraft.training.objective import PreviewItem

Prompt = tuple[int, PromptRow]  # With its index in the data.
MAX_CHARACTERS_PER_TOKEN = 64  # Bounds how much of a huge tool result is tokenized.
TOKENS_AROUND_RESULT = 32  # An allowance for what the template writes around a tool's result.


class AgentSettings(TurnSettings, Decoding):
    keep_stop: bool = Field(False, description="Leave a stop text at the end of the completion that rewards get.")


class Agent:
    """A policy with its tools or environments. Without any, each trajectory is one turn."""

    def __init__(self, policy: Policy, code: WithTools, settings: AgentSettings, may_truncate: bool = False) -> None:
        self.policy, self.settings, self.may_truncate = policy, settings, may_truncate
        self.toolbox = Toolbox(code, settings)
        self.remote: RemoteSampler | None = None
        self.is_multi_turn = bool(code.tools or code.environment)
        self._specs = policy.world.on_main(self.toolbox.inspect_environments)
        specs = self._specs.values()
        self.tool_bytes = max(len(str(spec.schemas).encode()) for spec in specs) if self.is_multi_turn else 0
        self.reward_names = list(dict.fromkeys(spec.reward_name for spec in specs if spec.reward_name))
        if not self.is_multi_turn:
            for key, default in TurnSettings():
                harmless = (default, 1) if key == "max_turns" else (default,)
                if getattr(settings, key) not in harmless:
                    raise SettingsError(f"rollout.{key} has no effect without tools or an environment.")
        if settings.keep_stop and not settings.stop:
            raise SettingsError("rollout.keep_stop has no effect without rollout.stop.")
        for spec in specs:
            if spec.schemas:
                self._check_template(spec.schemas)

    def spec_for(self, columns: Mapping[str, Any]) -> EnvironmentSpec:
        return self._specs[self.toolbox.environment_name(columns)]

    def check(self, rows: Iterable[PromptRow], unused: Sequence[str]) -> None:
        """Refuse data that asks for tools which this run lacks, or has media that its servers cannot be sent."""
        for number, row in enumerate(rows, 1):
            if self.remote and media_of(sampling_prompt(row)):
                raise SettingsError(f"Row {number}: {NO_MEDIA}")
            try:
                self.spec_for(row.columns).check_extra_info(row.columns, unused)
                self.prompt_of(row)
            except DataError as error:
                raise DataError(f"Row {number}: {error}") from None

    def prompt_of(self, row: PromptRow) -> Dialogue:
        """The row's prompt, with the schemas of the tools that the row lists, or else of all tools."""
        if not self.is_multi_turn:
            return sampling_prompt(row)
        chat, schemas = as_chat(sampling_prompt(row), "user"), self.spec_for(row.columns).schemas
        available, listed = [schema["function"]["name"] for schema in schemas], _tool_names(chat)
        if unknown := next((name for name in listed if name not in available), None):
            raise DataError(f"It offers the tool {unknown}, which is not among `tools` or the environment's methods.")
        return chat if listed else with_template_inputs(chat, schemas)

    def encode(self, prompts: Sequence[Dialogue]) -> list[Tokens]:
        return self.policy.dialogues.prompts(prompts, self.settings.max_new_tokens, self.may_truncate)

    def preview(self, example: Prompt) -> list[PreviewItem]:
        [prompt] = self.encode([self.prompt_of(example[1])])
        label = "prompt, whose sampled completions are what is trained"
        if self.toolbox.factories:
            label += ", before `reset`"
        return [(label, prompt, self.policy.backbone.tokenizer)]

    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[Seed], with_reference: bool = False
    ) -> list[Trajectory]:
        trajectories = [Trajectory(index + 1, row.columns, self.prompt_of(row)) for index, row in prompts]
        if self.is_multi_turn:
            AgentLoop(self, trajectories, seeds).run()
            return trajectories
        dialogues = [trajectory.prompt for trajectory in trajectories]
        completions = self.policy.complete(
            dialogues, self.settings, seeds, self.remote, self.may_truncate, with_reference
        )
        for trajectory, completion in zip(trajectories, completions, strict=True):
            self.add_turn(trajectory, completion, trajectory.prompt)
        return trajectories

    def start_early(self, prompts: Sequence[Prompt], seeds: Sequence[Seed]) -> None:
        """Have the servers begin the first turns for these prompts, which a later `sample` will ask for."""
        assert self.remote is not None
        dialogues = [self.prompt_of(row) for _, row in prompts]
        grammars = self.policy.grammars(dialogues, self.settings)
        self.remote.prefetch(self.policy.requests(self.encode(dialogues), self.settings, seeds, grammars=grammars))

    def close(self) -> None:
        if self.remote:
            self.remote.close()

    def add_turn(self, trajectory: Trajectory, turn: Completion, context: Dialogue) -> None:
        trajectory.ended, trajectory.stop_text = turn.sample.ended, None
        if self.settings.stop:
            tail = self.policy.completion(context, turn.prompt, turn.sample, ()).text.removeprefix(turn.text)
            trajectory.stop_text = next((stop for stop in self.settings.stop if tail.startswith(stop)), None)
        if trajectory.stop_text and self.settings.keep_stop:
            turn = turn._replace(text=turn.text + trajectory.stop_text)
        trajectory.turns.append(turn)

    def _check_template(self, schemas: list[dict[str, Any]]) -> None:
        turns, chat = self.policy.dialogues.turns, with_template_inputs([DUMMY_QUESTION], schemas)
        turns.generation_prompt([*chat, DUMMY_CALL_TURN, DUMMY_RESULT])  # Raises if it cannot render a result.
        call_text = turns.reply(chat, DUMMY_CALL_TURN, turns.generation_prompt(chat)).removesuffix(turns.calls_end)
        try:
            self.policy.dialogues.check_writable(call_text)
        except DataError as error:
            raise DataError(f"The model cannot write a tool call. {error}") from None
        if "tool_calls" not in self.policy.reader.message(chat, call_text):
            raise DataError(f"The chat template writes a tool call in a form that cannot be read back. {TEMPLATE_HINT}")


class AgentLoop:
    """Runs a batch of trajectories to their ends. Every process holds them all, and the main one runs users' code."""

    def __init__(self, agent: Agent, trajectories: list[Trajectory], seeds: Sequence[Seed]) -> None:
        self.agent, self.trajectories, self.seeds = agent, trajectories, seeds
        self.policy, self.settings, self.dispatcher = agent.policy, agent.settings, agent.toolbox.dispatcher
        self._episodes: list[Episode] = []
        self._running_tools: dict[int, Future[Observation]] = {}
        self._patience_left = self.settings.patience
        self._chats: list[Chat] = []  # The context of each trajectory's latest turn.
        self._prompts: list[Tokens] = []  # That context, as tokens.

    def run(self) -> None:
        policy, trajectories = self.policy, self.trajectories
        with ExitStack() as cleanup:
            observations = policy.world.on_main(partial(self._reset_episodes, cleanup))
            for trajectory, observation in zip(trajectories, observations, strict=True):
                *earlier, last = as_chat(trajectory.prompt, "user")
                chat = [*earlier, with_content(last, content_parts(last) + content_parts(observation))]
                if MEDIA in observation and last["role"] == "assistant":
                    raise DataError(f"Row {trajectory.row} ends in a reply, to which `reset` can add only text.")
                if not (earlier or chat[0]["content"]):
                    raise DataError(f"Row {trajectory.row} has no prompt, and the environment's `reset` returned none.")
                trajectory.prompt, trajectory.messages = chat, []
                chat = policy.dialogues.fit_chat(chat, self.settings.max_new_tokens, self.agent.may_truncate)
                self._chats.append(chat)
            self._prompts = policy.count_truncated(self.agent.encode([t.prompt for t in trajectories]))
            with policy.inference(), self.agent.remote or policy.new_sampler() as sampler:
                self._converse(sampler)
            if not self.agent.remote:
                policy.count_padded_tokens([trajectory.turns[-1] for trajectory in trajectories])
            for trajectory, rewards in zip(trajectories, policy.world.on_main(self._rewards), strict=True):
                trajectory.environment_rewards = rewards
                trajectory.text = policy.backbone.tokenizer.decode(trajectory.ids, skip_special_tokens=True)

    def _converse(self, sampler: Sampler) -> None:
        """For each trajectory: submit a turn, take its sample, run its tools, and submit the next."""
        sampling = {index: sampler.submit(self._request(index)) for index in range(len(self.trajectories))}
        awaiting_tools: set[int] = set()
        while sampling or awaiting_tools:
            sampler.step()
            replies = {}
            for index in sorted(index for index, future in sampling.items() if future.done()):
                if reply := self._add_reply(index, sampling.pop(index).result()):
                    replies[index] = reply
                else:
                    sampler.end_conversation(index)
            observations = self.policy.world.on_main(partial(self._run_tools, replies, must_wait=not sampling))
            awaiting_tools = awaiting_tools.union(replies).difference(observations)
            for index, observation in observations.items():
                if self._add_observation(index, observation):
                    sampling[index] = sampler.submit(self._request(index))
                else:
                    sampler.end_conversation(index)

    def _request(self, index: int) -> SampleRequest:
        seed, turns = self.seeds[index], len(self.trajectories[index].turns)
        seed, grammars = (*seed, turns) if turns else seed, self.policy.grammars([self._chats[index]], self.settings)
        [request] = self.policy.requests([self._prompts[index]], self.settings, [seed], grammars=grammars)
        request.conversation = index
        return request

    def _reset_episodes(self, cleanup: ExitStack) -> list[dict[str, Any]]:
        resets = []
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        for trajectory, seed in zip(self.trajectories, self.seeds, strict=True):
            random.seed(repr(seed))
            np.random.seed(random.getrandbits(32))
            tool_names = _tool_names(as_chat(trajectory.prompt, "user"))
            episode = Episode(self.agent.toolbox, trajectory.columns, trajectory.row, tool_names)
            self._episodes.append(episode)
            cleanup.callback(episode.worker.close)
            self.dispatcher.wait([creation := self.dispatcher.spawn(episode.create_environment)])
            reset_is_async, trajectory.environment = creation.result(), episode.environment
            resets.append(self.dispatcher.spawn(episode.reset))
            if not reset_is_async:  # One at a time, so that each draws the same from the seeded generators every time.
                self.dispatcher.wait(resets[-1:])
        self.dispatcher.wait(resets)
        return [reset.result() for reset in resets]

    def _rewards(self) -> list[dict[str, Any]]:
        if not self.agent.reward_names:
            return [{} for _ in self._episodes]
        self.dispatcher.wait(rewards := [self.dispatcher.spawn(episode.reward) for episode in self._episodes])
        names = (self.agent.spec_for(trajectory.columns).reward_name for trajectory in self.trajectories)
        return [{name: reward.result()} if name else {} for name, reward in zip(names, rewards, strict=True)]

    def _add_reply(self, index: int, sample: Sample) -> dict[str, Any] | None:
        """Record a turn. Return its message, or None if the trajectory has reached a limit."""
        trajectory, chat = self.trajectories[index], self._chats[index]
        turn = self.policy.completion(chat, self._prompts[index], sample, self.settings.stop)
        self.agent.add_turn(trajectory, turn, chat)
        parse = partial(self.policy.reader.message, chat, may_call=sample.ended and bool(_tool_names(chat)))
        message = parse(turn.text + (trajectory.stop_text or ""))  # The stop text may be what closes a call.
        if trajectory.stop_text and "tool_calls" not in message:
            message = parse(trajectory.turns[-1].text)
        for number, call in enumerate(message.get("tool_calls", ())):
            call["id"] = f"{len(trajectory.turns):05}{number:04}"  # Some templates write it, so it must not be random.
        assert trajectory.messages is not None
        trajectory.messages.append(message)
        if "tool_calls" in message and len(trajectory.turns) >= self.settings.max_turns:
            trajectory.ended = False
        return message if trajectory.ended else None

    def _run_tools(self, replies: dict[int, dict[str, Any]], must_wait: bool) -> dict[int, Observation]:
        """Start answering the `replies`, and return the observations that are ready: with `must_wait`, at least one.

        While the patience lasts it waits for all of them, so that the batches do not depend on timing.
        """
        running = self._running_tools
        for index, reply in replies.items():
            running[index] = self.dispatcher.spawn(partial(self._episodes[index].step, reply))
        started = time.monotonic()
        self.dispatcher.wait(running.values(), self._patience_left)
        self._patience_left = max(self._patience_left - (time.monotonic() - started), 0)
        if must_wait:
            self.dispatcher.wait(running.values(), count=1)
        ready = sorted(index for index, future in running.items() if future.done())
        return {index: self._truncate_results(index, running.pop(index).result()) for index in ready}

    def _truncate_results(self, index: int, observation: Observation) -> Observation:
        """Truncate tools' results to `rollout.max_tool_tokens`, or without that, if they do not fit the context."""
        tokenizer, messages, failed = self.policy.backbone.tokenizer, [], list(observation.failed)
        are_results = bool(failed)  # A user's message is never truncated: one that is too long ends the trajectory.
        limit = self.policy.max_length
        if are_results and (self.settings.max_tool_tokens or not self._results_fit(index, observation)):
            limit = self.settings.max_tool_tokens or self.policy.max_length // 4
        for number, message in enumerate(observation.messages):
            content = message["content"]
            text = content[: limit * MAX_CHARACTERS_PER_TOKEN].encode(errors="replace").decode()
            message, is_cut = message | {"content": text}, len(text) < len(content)
            if is_cut or (are_results and len(plain_ids(tokenizer, [text_of(message)])[0]) > limit):
                text = text_of(message)
                if are_results:
                    error, failed[number] = f"{len(content):,} characters are too many", True
                    text = tokenizer.decode(plain_ids(tokenizer, [text])[0][:limit]) + "\n" + str({"error": error})
                    warning = OverflowError(f"{error}. See rollout.max_tool_tokens.")
                    self.agent.toolbox.warn_once(message["name"], warning)
                message = with_content(message, [*message.get(MEDIA, ()), text])  # No picture or sound is cut off.
            messages.append(message)
        return Observation(messages, failed)

    def _results_fit(self, index: int, observation: Observation) -> bool:
        turn, limit = self.trajectories[index].turns[-1], self.policy.max_length
        texts = [message["content"][: limit * MAX_CHARACTERS_PER_TOKEN] for message in observation.messages]
        size = sum(len(ids) + TOKENS_AROUND_RESULT for ids in plain_ids(self.policy.backbone.tokenizer, texts))
        return turn.prompt.size + len(turn.sample.ids) + size < limit

    def _add_observation(self, index: int, observation: Observation) -> bool:
        """Record the observation, and build the next turn's prompt. Return whether there is a next turn."""
        trajectory, chat = self.trajectories[index], self._chats[index]
        trajectory.tool_calls += len(observation.failed)
        trajectory.tool_errors += sum(observation.failed)
        trajectory.ended = not observation.messages
        if trajectory.ended or len(trajectory.turns) == self.settings.max_turns:
            return False
        assert trajectory.messages is not None
        next_chat, turn = [*append_answer(chat, trajectory.messages[-1:]), *observation.messages], trajectory.turns[-1]
        reply_index = len(chat) - 1 if ends_in_prefill(chat) else len(chat)
        sampled = (*turn.prompt.ids, *turn.sample.ids)
        try:
            prompt = self.policy.dialogues.next_turn_prompt(next_chat, reply_index, sampled)
        except NoMediaError as error:
            noun = NOUNS[media_of(observation.messages)[0].kind]
            problem = f"a tool or the environment returned a {noun}, which the model does not take"
            raise CodeError(f"On row {trajectory.row}, {problem}.") from error
        except DataError as error:  # Some templates refuse two calls in one reply.
            self.agent.toolbox.warn_once("the chat template", error)
            trajectory.tool_errors += 1
            return False
        if prompt is None:
            return False
        trajectory.messages += observation.messages  # Only now: rewards must not get messages that the model never saw.
        self._chats[index], self._prompts[index] = next_chat, prompt
        return True


def _tool_names(chat: Chat) -> list[str]:
    return [tool["function"]["name"] for tool in template_inputs_of(chat).get("tools", ())]
