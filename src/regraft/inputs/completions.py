"""Tokenizes prompts and completions for a policy, and marks the tokens that are trained."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

from regraft.core.errors import DataError
from regraft.core.media import media_of
from regraft.core.tokens import Chat, Dialogue, Tokens, common_prefix, merge_turns, sequence_for_targets
from regraft.data.chats import append_answer, is_trained, template_inputs_of
from regraft.inputs.dialogues import DialogueEncoder, system_prompt_end
from regraft.inputs.text import LENGTH_CAP, TextEncoder
from regraft.inputs.tokenizer import Ids, plain_ids
from regraft.inputs.turn_tokens import EncodedTurn, encode_turns, slice_chat
from regraft.inputs.turns import TurnRenderer


class PolicyEncoder(DialogueEncoder):
    """For a causal language model. `TargetEncoder` is for an encoder-decoder."""

    has_sources, has_template = False, True
    decoder_prompt: Ids = ()  # What an encoder-decoder's completions are sampled after. It is no text.

    def __init__(
        self, encoder: TextEncoder, options: Mapping[str, Any], eos_ids: Collection[int], truncates: bool = False
    ) -> None:
        super().__init__(encoder, options, truncates)
        self._eos_ids = eos_ids

    @property
    def max_decoder_length(self) -> int:
        """The most tokens that a prompt's `ids` and its completion may have together."""
        return self.max_length

    @property
    def window(self) -> int:
        """How many tokens of a document are trained at once. The longest contexts would not fit in memory."""
        return self.max_length if self.truncates else min(self.max_length, LENGTH_CAP)

    @cached_property
    def turns(self) -> TurnRenderer:
        return TurnRenderer(self.template, self._eos_ids)

    @property
    def end_tokens(self) -> set[int]:
        """The checkpoint's EOS ids, and the ids with which its chat template ends a turn."""
        if self.tokenizer.chat_template:
            with suppress(DataError):  # A template that takes no ordinary chat says so when it is given one.
                return {*self._eos_ids, *self.tokenizer.convert_tokens_to_ids(self.turns.ends)}
        return set(self._eos_ids)

    @property
    def suppressed_tokens(self) -> tuple[int, ...]:
        """Those that the checkpoint asks never to sample."""
        return ()

    @property
    def suppressed_first_tokens(self) -> tuple[int, ...]:
        return ()

    def decode(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """The text of the `ids` that were sampled after `prompt`."""
        tokenizer, prompt = self.tokenizer, prompt[len(self.decoder_prompt) :]
        # Other special tokens stay, since they may mark reasoning or tool calls.
        skipped = tokenizer.pad_token_id, tokenizer.bos_token_id
        ids = [token for token in ids if token not in skipped]
        # Decode after the prompt's last token, or SentencePiece would drop a leading space.
        last = [token for token in prompt[-1:] if token >= 0]
        anchor, anchored = tokenizer.decode(last), str(tokenizer.decode([*last, *ids]))
        return anchored.removeprefix(anchor) if anchored.startswith(anchor) else str(tokenizer.decode(ids))

    def check_sequence(self, prompt: str, completion: str) -> Tokens:
        """The sequence for one of a policy's `check_inputs`."""
        return self.answers(prompt, completion)[0][0]

    def prompts(
        self, prompts: Sequence[Dialogue], max_new_tokens: int | None = None, may_truncate: bool = False
    ) -> list[Tokens]:
        """Tokenize prompts for generation. One that leaves no room for a new token is refused.

        In training (`may_truncate`) with `model.max_length` set, it is truncated instead.
        """
        budget = self._prompt_budget(max_new_tokens)

        def fit(prompt: Dialogue) -> Tokens:
            if len(ids := self._prompt_ids(prompt)) < self.max_length:
                return Tokens(ids)
            if not (self.truncates and may_truncate):
                raise self._too_long("The prompt with a reply", prompt, may_truncate)
            if isinstance(prompt, str):
                return Tokens(self._drop_start(ids, len(ids) - budget), truncated=True)
            shorter = self._prompt_ids(self.fit_chat(prompt, max_new_tokens, may_truncate))
            return Tokens(shorter, truncated=shorter != ids)

        return [fit(self._abridge(prompt)) for prompt in prompts]

    def prompt_from_ids(self, ids: Ids) -> Tokens:
        if len(ids) >= self.max_length:
            raise DataError(
                f"{len(ids)} token ids leave no room for a reply in the context of {self.max_length:,} tokens."
            )
        return Tokens(ids)

    def check_writable(self, text: str) -> None:
        """Refuse a text that the model has no tokens to write. Causal models fall back on bytes."""

    def fit_chat(self, chat: Chat, max_new_tokens: int | None, may_truncate: bool) -> Chat:
        """The chat as `prompts` truncates it."""
        chat, budget = cast(Chat, self._abridge(chat)), self._prompt_budget(max_new_tokens)
        if not (self.truncates and may_truncate) or len(self._prompt_ids(chat)) < self.max_length:
            return chat
        return self._truncate_chat(chat, lambda shorter: len(self._prompt_ids(shorter)), self.max_length - budget)

    def next_turn_prompt(self, chat: Chat, index: int, sampled: Ids) -> Tokens | None:
        """The prompt for the next reply in `chat`, or None if it leaves no room for that.

        `sampled` holds the prompt and the reply of the message at `index`.
        """
        ids = self._continue_ids(chat, index, sampled)
        return Tokens(ids) if len(ids) < self.max_length else None

    def _continue_ids(self, chat: Chat, index: int, sampled: Ids) -> Ids:
        """The sampled ids are kept as they are, unless the template rewrites earlier turns. Then all is tokenized."""
        prompt, context = self.turns.generation_prompt(chat), chat[:index]
        with suppress(DataError):
            last_prompt = self.turns.generation_prompt(context)
            last_turn = last_prompt + self.turns.reply(context, chat[index], last_prompt)
            if prompt.startswith(last_turn):
                # The new text is tokenized after the turn's end token, as it would be within the whole prompt.
                end_id = self.tokenizer.convert_tokens_to_ids(self.turns.end_of(chat[index]))
                new_text = self.tokenizer.convert_ids_to_tokens(end_id) + prompt.removeprefix(last_turn)
                new = self.template.encode(new_text, chat[index:], continues=True)
                return sampled + (new[1:] if sampled[-1] == end_id else new)
        return self.template.encode(prompt, chat)

    def answer(self, prompt: Dialogue, completion: Dialogue) -> list[Tokens]:
        """The sequences that train the completion's text or replies, and the token that ends each.

        That is one sequence, unless it takes several windows, or the template rewrites earlier turns.
        A chat with media gets no windows, since the later ones would learn to write of what they do not hold.
        """
        prompt = self._abridge(prompt)
        if isinstance(prompt, str):
            return self._text_windows(prompt, str(completion))
        if media_of(prompt) or media_of(completion):
            return self.answers(prompt, completion)[0]
        return self._chat_windows(prompt, cast(Chat, completion))

    def answers(self, prompt: Dialogue, *completions: Dialogue) -> list[list[Tokens]]:
        """Each completion's sequences without windows, for DPO and KTO. All lose the same part of a long prompt.

        For two texts without a prompt, the tokens that they share are the prompt.
        """
        prompt, is_pair = self._abridge(prompt), len(completions) == 2
        completions = self._abridge_pair(*completions) if is_pair else tuple(map(self._abridge, completions))
        if not isinstance(prompt, str):
            return self._chat_answers(prompt, [chat for chat in completions if not isinstance(chat, str)])
        all_ids, starts = zip(*(self._text_ids(prompt, str(text)) for text in completions), strict=True)
        longest = max(map(len, all_ids))
        if longest > self.max_length and not self.truncates:
            raise self._too_long("The prompt with its answer", prompt or completions[0])
        if prompt == "" and is_pair:
            shared = common_prefix(*all_ids)
            starts = tuple(max(start, min(shared, len(ids) - 1)) for ids, start in zip(all_ids, starts, strict=True))
        prompt_length = min((start for ids, start in zip(all_ids, starts, strict=True) if start < len(ids)), default=0)
        dropped = self._prompt_tokens_to_drop(all_ids[0], longest, prompt_length)

        def fit(ids: Ids, start: int) -> list[Tokens]:
            """Truncate to fit. A truncated answer gets no EOS, or the model would learn to stop in mid-sentence."""
            fitted = self._drop_start(ids, dropped)[: self.max_length]
            targets = range(start - dropped, len(fitted))
            return [sequence_for_targets(fitted, targets, truncated=len(fitted) < len(ids))] if targets else []

        return list(map(fit, all_ids, starts))

    def _chat_answers(self, prompt: Chat, completions: list[Chat]) -> list[list[Tokens]]:
        sides = [encode_turns(self.turns, *turns_to_train(prompt, completion)) for completion in completions]
        if not self.truncates and any(turn.length > self.max_length for turns in sides for turn in turns):
            raise self._too_long("The prompt with its answer", prompt)
        # The first turns share their prompt, so each leaves room for the longest first reply.
        longest_first = max((len(turns[0].reply) for turns in sides if turns), default=0)

        def fit(index: int, turn: EncodedTurn) -> tuple[Ids, Ids, bool]:
            ids, reply_length = turn.prompt, len(turn.reply) if index else longest_first
            if len(ids) + reply_length > self.max_length:
                ids = self._truncate_prompt(turn, reply_length)
            reply = turn.reply[: self.max_length - len(ids)]
            return ids, reply, (ids, reply) != (turn.prompt, turn.reply)

        return [merge_turns(fit(index, turn) for index, turn in enumerate(turns)) for turns in sides]

    def _text_windows(self, prompt: str, completion: str) -> list[Tokens]:
        (ids, start), dropped = self._text_ids(prompt, completion), 0
        if start >= len(ids):
            return []
        if not prompt:
            return self._windows(ids, start, self.window, overlap=1)
        if start >= self.max_length:
            if not self.truncates:
                raise self._too_long("The prompt", prompt)
            dropped = self._prompt_tokens_to_drop(ids, len(ids), start)
        ids = self._drop_start(ids, dropped)
        return self._windows(ids, start - dropped, self.max_length, self.max_length // 2, truncated=dropped > 0)

    def _chat_windows(self, prompt: Chat, completion: Chat) -> list[Tokens]:
        """Split a chat into windows of whole turns. Each later one repeats the system prompt and latest exchanges."""
        chat, indices, prefilled = turns_to_train(prompt, completion)
        sequences: list[Tokens] = []
        while indices:
            turns = encode_turns(self.turns, chat, indices, prefilled, self.max_length)
            fitting = [(turn.prompt, turn.reply, False) for turn in turns if turn.length <= self.max_length]
            sequences += merge_turns(fitting) if fitting else self._turn_windows(turns[0])
            done = max(len(fitting), 1)
            if done == len(indices):
                break
            shorter = self._drop_old_messages(chat, indices[done - 1], indices[done])
            indices = [index - (len(chat) - len(shorter)) for index in indices[done:]]
            chat, prefilled = shorter, None
        return sequences

    def _drop_old_messages(self, chat: Chat, last_trained: int, next_trained: int) -> Chat:
        """Drop old exchanges, or calls with their results, until the next turn's prompt fits in half the context.

        No message after the index `last_trained` is dropped.
        """
        starts, inputs = [system_prompt_end(chat)], template_inputs_of(chat)
        for start in range(starts[0] + 1, min(last_trained + 2, next_trained)):
            if chat[start]["role"] == "user" or (chat[start]["role"], chat[start - 1]["role"]) == ("assistant", "tool"):
                starts.append(start)

        def fits(start: int) -> bool:
            prompt = self.turns.generation_prompt(slice_chat(chat, start, next_trained, inputs))
            return len(self.template.tokens.encode(prompt)) <= self.max_length // 2

        return slice_chat(chat, starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)], len(chat), inputs)

    def _turn_windows(self, turn: EncodedTurn) -> list[Tokens]:
        prompt = turn.prompt
        if len(prompt) >= self.max_length:
            if not self.truncates:
                raise self._too_long("The prompt", turn.context)
            prompt = self._truncate_prompt(turn, len(turn.reply))
        truncated = prompt != turn.prompt
        return self._windows(prompt + turn.reply, len(prompt), self.max_length, self.max_length // 2, truncated)

    def _windows(self, ids: Ids, start: int, size: int, overlap: int, truncated: bool = False) -> list[Tokens]:
        """Sequences that together score each token from `start` on, once. Each begins with the BOS, if there is one.

        A window reads at least `overlap` tokens of the one before. The last reads as many as fit.
        """
        bos, windows = self._bos_of(ids), []
        body_size = size - len(bos)
        for end in (*range(size, len(ids), max(body_size - overlap, 1)), len(ids)):
            window = bos + ids[max(end - body_size, len(bos)) : end]
            windows.append(sequence_for_targets(window, range(len(window) - (end - start), len(window)), truncated))
            start, truncated = end, False  # A row counts as truncated only once.
        return windows

    def _truncate_prompt(self, turn: EncodedTurn, reply_length: int) -> Ids:
        render = self.turns.prompt if turn.is_prefilled else self.turns.generation_prompt

        def encode(chat: Chat) -> Ids:
            return self.template.encode(render(chat), chat)

        return encode(self._truncate_chat(turn.context, lambda chat: len(encode(chat)), reply_length))

    def _prompt_budget(self, max_new_tokens: int | None) -> int:
        """The length that a prompt is truncated to. The reply gets up to half the context."""
        return max(self.max_length - (max_new_tokens or self.max_length), self.max_length // 2)

    def _prompt_ids(self, prompt: Dialogue) -> Ids:
        if isinstance(prompt, str):
            return self._encode_with_bos(prompt) or self._eos
        return self.template.encode(self.turns.prompt(prompt), prompt)

    def _text_ids(self, prompt: str, completion: str) -> tuple[Ids, int]:
        """The ids of the prompt, the completion and the EOS; and the index of the first one that is trained."""
        prompt_ids, ids = self._encode_with_bos(prompt), self._encode_with_bos(prompt + completion)
        start = common_prefix(prompt_ids, ids)
        if start < len(prompt_ids):
            # A token merged across the prompt's end. Sampling will see the prompt tokenized alone, so keep that.
            unmerged = (*prompt_ids, *plain_ids(self.tokenizer, [completion])[0])
            if self.tokenizer.decode(unmerged) == self.tokenizer.decode(ids):
                ids, start = unmerged, len(prompt_ids)
        return ids if len(ids) > start and ids[-1:] == self._eos else ids + self._eos, max(start, 1)

    def _encode_with_bos(self, text: str) -> Ids:
        bos, ids = self.encoder.special_tokens.before, tuple(plain_ids(self.tokenizer, [text])[0])
        return ids if ids[: len(bos)] == bos else bos + ids

    @property
    def _eos(self) -> Ids:
        if self.encoder.eos_id is None:
            raise DataError("The tokenizer has no EOS token, so a policy could not learn to stop.")
        return (self.encoder.eos_id,)


def turns_to_train(prompt: Chat, completion: Chat) -> tuple[Chat, list[int], Chat | None]:
    """The whole chat, the indices of the replies to train, and the prompt if that prefills the first of them."""
    chat = append_answer(prompt, completion)
    indices = [i for i in range(max(len(chat) - len(completion), 1), len(chat)) if is_trained(chat[i])]
    return chat, indices, prompt if indices and indices[0] < len(prompt) else None
