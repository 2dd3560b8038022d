"""Tokenizes for an encoder-decoder: a prompt is the encoder's source, and a completion is the decoder's target."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.core.tokens import Chat, Dialogue, Tokens, common_prefix, sequence_for_targets
from regraft.data.chats import ends_in_prefill
from regraft.inputs.completions import PolicyEncoder, turns_to_train
from regraft.inputs.control_tokens import ControlTokens
from regraft.inputs.text import TextEncoder
from regraft.inputs.tokenizer import Ids, plain_ids

NO_SHARED_PROMPT = (
    "An encoder-decoder needs to know where a pair's prompt ends, and this row has no prompt. "
    "Give it in a `prompt` column, or make `chosen` and `rejected` chats."
)
REPLY_HEADER = "\nAssistant:"  # In transcripts such as HH-RLHF's.
CHARACTERS_SHOWN = 30
NO_PROMPT = (
    "An encoder-decoder learns to write a completion for a prompt, and this row has no prompt. "
    "Give `prompt` and `completion` columns, or make them with data.template and data.target."
)
LOST_NEWLINES = (
    "The tokenizer reads a line break as a space, so each completion is taken as one line. "
    r"""To keep them, set model.new_tokens='["\n"]'."""
)


class UnwritableError(DataError):
    """A target has characters for which the tokenizer has no token."""

    def __init__(self, characters: list[str], unknown_token: str) -> None:
        self.characters, self.unknown_token = characters, unknown_token
        more = f" and {len(characters) - CHARACTERS_SHOWN} more" if len(characters) > CHARACTERS_SHOWN else ""
        super().__init__(
            f"The tokenizer has no token for {characters[:CHARACTERS_SHOWN]}{more}, so a target would have "
            f"{unknown_token} there. Add them with model.new_tokens."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return UnwritableError, (self.characters, self.unknown_token)  # Errors are sent between processes.


class TargetFormat(NamedTuple):
    """What stands around a target's text."""

    decoder_prompt: Ids  # What sampling begins with: the start token, and any that is forced after it.
    before: Ids  # The labels before the text. They begin with any forced token.
    after: Ids  # The labels after it, among them the EOS.


class TargetEncoder(PolicyEncoder):
    """`max_length` limits the source and the target, each by itself."""

    has_sources = True

    def __init__(
        self,
        encoder: TextEncoder,
        options: Mapping[str, Any],
        eos_ids: Collection[int],
        truncates: bool,
        target_format: TargetFormat,
        decoder_positions: int | None,
        vocab_size: int,
    ) -> None:
        super().__init__(encoder, options, eos_ids, truncates)
        self.decoder_prompt, self._before, self._after = target_format
        self._vocab_size = vocab_size
        self._decoder_positions, self._warned_of_unknown, self._checked_newlines = decoder_positions, False, False

    @property
    def max_decoder_length(self) -> int:
        return min(self.max_length, self._decoder_positions or self.max_length)

    def prompts(
        self, prompts: Sequence[Dialogue], max_new_tokens: int | None = None, may_truncate: bool = False
    ) -> list[Tokens]:
        return [self._prompt(self._abridge(prompt), may_truncate) for prompt in prompts]

    def prompt_from_ids(self, ids: Ids) -> Tokens:
        if len(ids) > self.max_length:
            raise DataError(f"{len(ids)} token ids do not fit the context of {self.max_length:,} tokens.")
        return Tokens(self.decoder_prompt, source=Tokens(ids))

    def fit_chat(self, chat: Chat, max_new_tokens: int | None, may_truncate: bool) -> Chat:
        chat = cast(Chat, self._abridge(chat))
        if not (self.truncates and may_truncate):
            return chat
        context = chat[:-1] if ends_in_prefill(chat) else chat
        return self._truncate_context(context) + chat[len(context) :]

    def next_turn_prompt(self, chat: Chat, index: int, sampled: Ids) -> Tokens | None:
        ids = self._context_ids(chat)
        return self.prompt_from_ids(ids) if len(ids) <= self.max_length else None

    def answer(self, prompt: Dialogue, completion: Dialogue) -> list[Tokens]:
        """A sequence for the text, or for each reply, whose source is then the chat before it."""
        if not prompt:
            raise DataError(NO_PROMPT)
        if isinstance(prompt, str):
            text = self.encoder.abridge(str(completion))
            ids = tuple(plain_ids(self.tokenizer, [text], as_target=True)[0])
            return [self._sequence(self._source(prompt, True), text, ids, self._after)]
        chat, indices, prefilled = turns_to_train(cast(Chat, self._abridge(prompt)), cast(Chat, completion))
        return [self._reply(chat[:index], chat[index], prefilled if index == indices[0] else None) for index in indices]

    def answers(self, prompt: Dialogue, *completions: Dialogue) -> list[list[Tokens]]:
        """Two transcripts without a prompt are split after the last reply header that they share."""
        if not prompt and len(completions) == 2:
            chosen, rejected = map(str, completions)
            before, header, _ = chosen[: common_prefix(chosen, rejected)].rpartition(REPLY_HEADER)
            if not header:
                raise DataError(NO_SHARED_PROMPT)
            prompt = before + header
            completions = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
        return [self.answer(prompt, completion) for completion in completions]

    def _prompt(self, prompt: Dialogue, may_truncate: bool) -> Tokens:
        ids = self.decoder_prompt
        if not isinstance(prompt, str) and ends_in_prefill(prompt):
            ids = ids[:1] + self._before + self._prefill_ids(prompt)
            if len(ids) >= self.max_decoder_length:
                raise self._too_long("The start of the reply", prompt, False, self.max_decoder_length)
            prompt = prompt[:-1]
        source = self._source(prompt, may_truncate)
        return Tokens(ids, truncated=source.truncated, source=source)

    def _source(self, prompt: Dialogue, may_truncate: bool) -> Tokens:
        if isinstance(prompt, str):
            [source] = self.encoder.encode([prompt])
        else:
            source = Tokens(self._context_ids(prompt))
            if len(source) > self.max_length:
                source = Tokens(self._context_ids(self._truncate_context(prompt)), truncated=True)
        self._check_have_rows(source.ids)
        if source.truncated and not (self.truncates and may_truncate):
            raise self._too_long("The prompt", prompt, may_truncate)
        if not self._warned_of_unknown and self.tokenizer.unk_token_id in source.ids:
            text = prompt if isinstance(prompt, str) else self.turns.generation_prompt(prompt)
            if unknown := self._unknown_characters(text, as_target=False):
                self._warned_of_unknown = True
                log.warning(
                    "The tokenizer has no token for %s, so the model cannot read them in a prompt.", unknown[:8]
                )
        return source

    def _too_long(self, what: str, dialogue: Dialogue, may_truncate: bool = True, limit: int = 0) -> DataError:
        error = super()._too_long(what, dialogue, may_truncate, limit)
        if self._decoder_positions:
            return error
        return DataError(f"{error} This model's positions are relative, so model.max_length may also be higher.")

    def _context_ids(self, chat: Chat) -> Ids:
        return self.encoder.add_special_tokens(self.template.encode(self.turns.generation_prompt(chat), chat))

    def _truncate_context(self, chat: Chat) -> Chat:
        if len(self._context_ids(chat)) <= self.max_length:
            return chat
        return self._truncate_chat(chat, lambda shorter: len(self._context_ids(shorter)))

    def _reply(self, context: Chat, message: dict[str, Any], prefilled: Chat | None) -> Tokens:
        [message], turns = cast(Chat, self._abridge([message])), self.turns
        context, end = cast(Chat, self._abridge(context)), turns.end_of(message)
        # The space that some templates put before a reply only parts it from its header.
        text = turns.reply(context, message, turns.generation_prompt(context)).removesuffix(end).removeprefix(" ")
        ids, end_id = self._reply_tokens.encode(text), self.tokenizer.convert_tokens_to_ids(end)
        # Where a token merges across the prefill's end, that token is trained.
        given = len(self._before) + common_prefix(self._prefill_ids(prefilled), ids) if prefilled else 0
        after = self._after if end_id in self._after else (end_id,)
        return self._sequence(self._source(context, True), text, ids, after, given)

    def _prefill_ids(self, chat: Chat) -> Ids:
        text = self.turns.prompt(chat).removeprefix(self.turns.generation_prompt(chat[:-1]))
        return self._reply_tokens.encode(text.removeprefix(" "))

    def _sequence(self, source: Tokens, text: str, text_ids: Ids, after: Ids, given: int = 0) -> Tokens:
        """The sequence that scores a target, apart from its first `given` labels. A truncated one gets no EOS."""
        self.check_writable(text, text_ids)
        self._check_have_rows(text_ids)
        if not self._checked_newlines and "\n" in text.strip():
            self._checked_newlines = True
            with_newline, with_space = plain_ids(self.tokenizer, ["a\nb", "a b"], as_target=True)
            if with_newline == with_space:
                log.warning(LOST_NEWLINES)
        labels, limit = self._before + text_ids + after, self.max_decoder_length
        if given >= limit or (len(labels) > limit and not self.truncates):
            raise self._too_long("The answer", text, given < limit, limit)
        ids, truncated = self.decoder_prompt[:1] + labels[:limit], source.truncated or len(labels) > limit
        return replace(sequence_for_targets(ids, range(1 + given, len(ids)), truncated), source=source)

    def check_writable(self, text: str, ids: Ids | None = None) -> None:
        ids = tuple(plain_ids(self.tokenizer, [text], as_target=True)[0]) if ids is None else ids
        if self.tokenizer.unk_token_id in ids and (unknown := self._unknown_characters(text, as_target=True)):
            raise UnwritableError(unknown, self.tokenizer.unk_token)

    def _check_have_rows(self, ids: Ids) -> None:
        if (highest := max(ids, default=0)) >= self._vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise DataError(f"The text has {token}, which is a token of the tokenizer but not of the model.")

    def _unknown_characters(self, text: str, as_target: bool) -> list[str]:
        """Those that become the unknown token. Where the text spells that token, it is meant."""
        characters = sorted(set(text.replace(self.tokenizer.unk_token, "")))
        tokenized = zip(characters, plain_ids(self.tokenizer, characters, as_target), strict=True)
        return [character for character, ids in tokenized if self.tokenizer.unk_token_id in ids]

    @cached_property
    def _reply_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, self.template.source, as_target=True)
