"""Samples trajectories: the policy replies, tools or an environment answer, and it goes on from its own ids."""

import random
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from regraft.core.errors import DataError, SettingsError
from regraft.core.tokens import Chat, Dialogue, Tokens
from regraft.data.chats import append_answer, ends_in_prefill, template_inputs_of, with_template_inputs
from regraft.data.dialogues import as_chat
from regraft.data.shapes.prompts import PromptRow, sampling_prompt
from regraft.generation.policy import Completion, Decoding, Policy
from regraft.generation.remote import RemoteSampler
from regraft.generation.sampling import Request, Sample
from regraft.inputs.chat_template import DUMMY_CALL_TURN, DUMMY_QUESTION, DUMMY_RESULT, TEMPLATE_HINT
from regraft.inputs.tokenizer import plain_ids
from regraft.rollouts.tools import Answer, Episode, Offer, Toolbox, TurnSettings, WithTools, refuse_unserved
from regraft.rollouts.trajectories import Trajectory
from regraft.training.objective import PreviewItem

Prompt = tuple[int, PromptRow]  # With its place in the data.
Seed = tuple[int, ...]
LONGEST_TOKEN = 64  # Characters. So much of a flood is looked at, for each token that may be kept.
RESULT_FRAME = 32  # Tokens allowed for what a template writes around a tool's result.


class AgentSettings(TurnSettings, Decoding):
    keep_stop: bool = Field(False, description="Leave a stop text at the end of the completion that rewards get.")


class Agent:
    """Without tools or an environment, each trajectory is one turn."""

    def __init__(self, policy: Policy, given: WithTools, settings: AgentSettings, may_cut: bool = False) -> None:
        self.policy, self.settings, self.toolbox = policy, settings, Toolbox(given, settings)
        self.may_cut = may_cut
        self.remote: RemoteSampler | None = None
        self.is_multi_turn = bool(given.tools or given.environment)
        self._offers = policy.world.on_main(self.toolbox.offers)
        self.tool_bytes = (
            max(len(str(offer.schemas).encode()) for offer in self._offers.values()) if self.is_multi_turn else 0
        )
        self.reward_names = list(dict.fromkeys(own.reward for own in self._offers.values() if own.reward))
        for key, usual in () if self.is_multi_turn else TurnSettings():
            if getattr(settings, key) != usual and (key, settings.max_turns) != ("max_turns", 1):
                raise SettingsError(f"rollout.{key} has no effect without tools or an environment.")
        if settings.keep_stop and not settings.stop:
            raise SettingsError("rollout.keep_stop has no effect without rollout.stop.")
        for offer in self._offers.values():
            if offer.schemas:
                self._check_template(offer.schemas)

    def offer_for(self, row: Mapping[str, Any]) -> Offer:
        return self._offers[self.toolbox.kind_of(row)]

    def check(self, rows: Iterable[PromptRow], unused: Sequence[str]) -> None:
        """Refuse data that asks for tools which this run lacks."""
        for number, row in enumerate(rows, 1):
            try:
                if not (self.offer_for(row.columns).takes_extra_info or "extra_info" in unused):
                    refuse_unserved(row.columns)
                self.prompt_of(row)
            except DataError as error:
                raise DataError(f"Row {number}: {error}") from None

    def prompt_of(self, row: PromptRow) -> Dialogue:
        """With the tools on offer: all of them, or those that the row itself lists."""
        if not self.is_multi_turn:
            return sampling_prompt(row)
        chat, schemas = as_chat(sampling_prompt(row), "user"), self.offer_for(row.columns).schemas
        if missing := [name for name in _offered(chat) if name not in (own["function"]["name"] for own in schemas)]:
            raise DataError(
                f"It offers the tool {missing[0]}, which is not among `tools` or the environment's methods."
            )
        return chat if _offered(chat) else with_template_inputs(chat, schemas)

    def encode(self, prompts: Sequence[Dialogue]) -> list[Tokens]:
        return self.policy.dialogues.prompts(prompts, self.settings.max_new_tokens, self.may_cut)

    def preview(self, example: Prompt) -> list[PreviewItem]:
        [prompt] = self.encode([self.prompt_of(example[1])])
        label = "prompt, whose sampled completions are what is trained" + ", before `reset`" * bool(
            self.toolbox.factories
        )
        return [(label, prompt, self.policy.backbone.tokenizer)]

    def sample(self, prompts: Sequence[Prompt], seeds: Sequence[Seed]) -> list[Trajectory]:
        made = [Trajectory(place + 1, row.columns, self.prompt_of(row)) for place, row in prompts]
        if self.is_multi_turn:
            Conversations(self, made, seeds).run()
            return made
        completions = self.policy.complete(
            [own.prompt for own in made], self.settings, seeds, self.remote, self.may_cut
        )
        for trajectory, completion in zip(made, completions, strict=True):
            self.add_turn(trajectory, completion, trajectory.prompt)
        return made

    def start_early(self, prompts: Sequence[Prompt], seeds: Sequence[Seed]) -> None:
        """Have the servers begin a later `sample` of these."""
        assert self.remote is not None
        encoded = self.encode([self.prompt_of(row) for _, row in prompts])
        self.remote.start_early(self.policy.requests(encoded, self.settings, seeds))

    def close(self) -> None:
        if self.remote:
            self.remote.close()

    def add_turn(self, trajectory: Trajectory, turn: Completion, context: Dialogue) -> None:
        trajectory.ended, trajectory.stop_text = turn.sample.ended, None
        if self.settings.stop:
            rest = self.policy.completion(context, turn.prompt, turn.sample, ()).text.removeprefix(turn.text)
            trajectory.stop_text = next((stop for stop in self.settings.stop if rest.startswith(stop)), None)
        kept = (trajectory.stop_text or "") * self.settings.keep_stop
        trajectory.turns.append(turn._replace(text=turn.text + kept))

    def _check_template(self, schemas: list[dict[str, Any]]) -> None:
        turns, chat = self.policy.dialogues.turns, with_template_inputs([DUMMY_QUESTION], schemas)
        turns.generation_prompt([*chat, DUMMY_CALL_TURN, DUMMY_RESULT])
        written = turns.reply(chat, DUMMY_CALL_TURN, turns.generation_prompt(chat)).removesuffix(turns.ends[1])
        if "tool_calls" not in self.policy.reader.message(chat, written):
            raise DataError(f"The chat template writes a tool call in a form that cannot be read back. {TEMPLATE_HINT}")


class Conversations:
    """The trajectories of one batch as they grow. Every process keeps them all, and the first runs users' code."""

    def __init__(self, agent: Agent, trajectories: list[Trajectory], seeds: Sequence[Seed]) -> None:
        self.agent, self.trajectories, self.seeds = agent, trajectories, seeds
        self.policy, self.settings, self.dispatcher = agent.policy, agent.settings, agent.toolbox.dispatcher
        self._episodes: list[Episode] = []
        self._pending: dict[int, Future[Answer]] = {}
        self._patience = self.settings.patience
        self._prompts: dict[int, Tokens] = {}  # Of each one's latest turn.
        self._chats: dict[int, Chat] = {}  # What that prompt stands for.

    def run(self) -> None:
        policy, dialogues = self.policy, self.policy.dialogues
        with ExitStack() as episodes:
            observations = policy.world.on_main(partial(self._begin, episodes))
            for row, (own, seen) in enumerate(zip(self.trajectories, observations, strict=True)):
                *earlier, last = as_chat(own.prompt, "user")
                own.prompt, own.messages = [*earlier, last | {"content": last["content"] + seen}], []
                if not (earlier or own.prompt[0]["content"]):
                    raise DataError(f"Row {own.row} has no prompt, and the environment's `reset` returned none.")
                self._chats[row] = dialogues.fit_chat(own.prompt, self.settings.max_new_tokens, self.agent.may_cut)
            prompts = self.agent.encode([own.prompt for own in self.trajectories])
            self._prompts = dict(enumerate(policy.count_truncated(prompts)))
            with policy.inference():
                requests = policy.requests(prompts, self.settings, self.seeds)
                (self.agent.remote or policy.sampler).sample(requests, self._next_turns)
            for own, rewards in zip(self.trajectories, policy.world.on_main(self._rewards), strict=True):
                own.own_rewards, own.text = rewards, policy.backbone.tokenizer.decode(own.ids, skip_special_tokens=True)

    def _begin(self, episodes: ExitStack) -> list[str]:
        resets = []
        episodes.callback(random.setstate, random.getstate())
        episodes.callback(np.random.set_state, np.random.get_state())
        for own, seed in zip(self.trajectories, self.seeds, strict=True):
            random.seed(repr(seed))
            np.random.seed(random.getrandbits(32))
            episode = Episode(self.agent.toolbox, own.columns, own.row, _offered(as_chat(own.prompt, "user")))
            self._episodes.append(episodes.enter_context(closing(episode)))
            self.dispatcher.wait([made := self.dispatcher.spawn(episode.make)])
            may_overlap, own.environment = made.result(), episode.environment
            resets.append(self.dispatcher.spawn(episode.reset))
            # One after the other, so that what they draw from the seeded generators is the same each time.
            self.dispatcher.wait([] if may_overlap else resets[-1:])
        self.dispatcher.wait(resets)
        return [reset.result() for reset in resets]

    def _rewards(self) -> list[dict[str, Any]]:
        if not self.agent.reward_names:
            return [{} for _ in self._episodes]
        self.dispatcher.wait(asked := [self.dispatcher.spawn(episode.reward) for episode in self._episodes])
        names = (self.agent.offer_for(own.columns).reward for own in self.trajectories)
        return [{name: own.result()} if name else {} for name, own in zip(names, asked, strict=True)]

    def _next_turns(self, samples: Mapping[int, Sample], is_idle: bool) -> dict[int, Request | None]:
        replies = {row: self._reply(row, sample) for row, sample in samples.items()}
        unanswered = {row: reply for row, reply in replies.items() if reply is not None}
        answers = self.policy.world.on_main(partial(self._answers, unanswered, is_idle))
        return dict.fromkeys(replies.keys() - unanswered) | {row: self._request(row, a) for row, a in answers.items()}

    def _reply(self, row: int, sample: Sample) -> dict[str, Any] | None:
        """Note a turn. Returns its message, unless the trajectory is cut there."""
        own, chat = self.trajectories[row], self._chats[row]
        turn = self.policy.completion(chat, self._prompts[row], sample, self.settings.stop)
        self.agent.add_turn(own, turn, chat)
        read = partial(self.policy.reader.message, chat, calls=sample.ended and bool(_offered(chat)))
        message = read(turn.text + (own.stop_text or ""))  # The stop text may be what closes a call.
        message = message if "tool_calls" in message or not own.stop_text else read(own.turns[-1].text)
        for number, call in enumerate(message.get("tool_calls", ())):
            call["id"] = f"{len(own.turns):05}{number:04}"  # Some templates write it, so it must not be random.
        assert own.messages is not None
        own.messages.append(message)
        own.ended &= "tool_calls" not in message or len(own.turns) < self.settings.max_turns
        return message if own.ended else None

    def _answers(self, replies: dict[int, dict[str, Any]], is_idle: bool) -> dict[int, Answer]:
        """Those that are ready. While the patience lasts that is all, so that the batches never depend on timing."""
        for row, reply in replies.items():
            self._pending[row] = self.dispatcher.spawn(partial(self._episodes[row].answer, reply))
        started = time.monotonic()
        self.dispatcher.wait(self._pending.values(), self._patience)
        self._patience = max(self._patience - (time.monotonic() - started), 0)
        if is_idle:
            self.dispatcher.wait(self._pending.values(), count=1)
        ready = sorted(row for row, own in self._pending.items() if own.done())
        return {row: self._bounded(row, self._pending.pop(row).result()) for row in ready}

    def _bounded(self, row: int, answer: Answer) -> Answer:
        """Results are cut to `rollout.max_tool_tokens`. Without that, only if they do not fit the context."""
        tokenizer, messages, failed = self.policy.backbone.tokenizer, [], list(answer.failed)
        most = self.policy.max_length  # A user's message is never shortened: one that is too long ends the trajectory.
        if failed and (self.settings.max_tool_tokens or not self._results_fit(row, answer)):
            most = self.settings.max_tool_tokens or self.policy.max_length // 4
        for place, message in enumerate(answer.messages):
            text = message["content"][: most * LONGEST_TOKEN].encode(errors="replace").decode()
            if failed and (len(ids := plain_ids(tokenizer, [text])[0]) > most or len(text) < len(message["content"])):
                error = f"{len(message['content']):,} characters are too many"
                text, failed[place] = f"{tokenizer.decode(ids[:most])}\n{ ({'error': error}) }", True
                self.agent.toolbox.tell_of(message["name"], OverflowError(f"{error}. See rollout.max_tool_tokens."))
            messages.append(message | {"content": text})
        return Answer(messages, failed)

    def _results_fit(self, row: int, answer: Answer) -> bool:
        turn, limit = self.trajectories[row].turns[-1], self.policy.max_length
        texts = [message["content"][: limit * LONGEST_TOKEN] for message in answer.messages]
        size = sum(len(ids) + RESULT_FRAME for ids in plain_ids(self.policy.backbone.tokenizer, texts))
        return len(turn.prompt) + len(turn.sample.ids) + size < limit

    def _request(self, row: int, answer: Answer) -> Request | None:
        own, chat, dialogues = self.trajectories[row], self._chats[row], self.policy.dialogues
        own.tool_calls, own.tool_errors = own.tool_calls + len(answer.failed), own.tool_errors + sum(answer.failed)
        if not answer.messages or len(own.turns) == self.settings.max_turns:
            own.ended = not answer.messages
            return None
        assert own.messages is not None
        whole, ids = [*append_answer(chat, own.messages[-1:]), *answer.messages], None
        try:
            turn, place = own.turns[-1], len(chat) - ends_in_prefill(chat)
            ids = dialogues.next_turn_prompt(whole, place, (*turn.prompt.ids, *turn.sample.ids))
        except DataError as error:  # As some do when the model makes two calls at once.
            self.agent.toolbox.tell_of("the chat template", error)
            own.tool_errors += 1
        if ids is None or len(ids) >= self.policy.max_length:
            own.ended = False
            return None
        own.messages += answer.messages  # Only what the model has seen, since rewards take the last one for its own.
        self._chats[row], self._prompts[row] = whole, Tokens(ids)
        return self.policy.requests([Tokens(ids)], self.settings, [(*self.seeds[row], len(own.turns))])[0]


def _offered(chat: Chat) -> list[str]:
    return [tool["function"]["name"] for tool in template_inputs_of(chat).get("tools", ())]
