"""Prompts and answers to token ids, with the positions that a policy is trained on."""

from collections.abc import Sequence
from functools import cached_property

from regraft.backbone.text.chat import render
from regraft.backbone.text.dialogues import DialogueEncoder, Ids
from regraft.backbone.text.tokenizer import plain_ids
from regraft.errors import DataError
from regraft.progress import log
from regraft.tokens import Chat, Dialogue, Tokens, common_prefix, predicting

SENTINEL = "\ue000"  # Of Unicode's private use, so no template writes it.
TOKENS_TO_TURN_END = 3  # A template may put a space or a line break between a reply and its end token.

Marked = tuple[Ids, list[int]]  # Ids, and the positions of those that are trained on.


class PolicyEncoder(DialogueEncoder):
    _warned_of_loss = False

    def prompts(self, prompts: Sequence[Dialogue], max_new_tokens: int) -> list[Tokens]:
        """A long prompt loses its start, to leave room for the completion; but it may keep half of the limit."""
        room = max(self.max_length - max_new_tokens, self.max_length // 2)
        whole = map(self._prompt, prompts)
        return [Tokens(self._drop_start(ids, len(ids) - room), cut=len(ids) > room) for ids in whole]

    def answer(self, prompt: Dialogue, completion: Dialogue) -> Tokens:
        """Trained on are the completion's text or assistant turns, and the token that ends each."""
        return self._fit([self._mark(prompt, completion)])[0]

    def answers(self, prompt: Dialogue, chosen: Dialogue, rejected: Dialogue) -> tuple[Tokens, Tokens]:
        """Both lose the same start. With no prompt, it is the tokens that the two texts share."""
        marked = [self._mark(prompt, side) for side in (chosen, rejected)]
        if prompt == "":
            shared = common_prefix(marked[0][0], marked[1][0])
            marked = [(ids, [p for p in positions if p >= min(shared, len(ids) - 1)]) for ids, positions in marked]
        first, second = self._fit(marked)
        return first, second

    @cached_property
    def turn_end(self) -> int | None:
        """The token with which the chat template ends a reply."""
        ids, positions = self._mark([{"role": "user", "content": "a"}], [{"role": "assistant", "content": "b"}])
        return ids[positions[-1]] if ids[positions[-1]] in self._special else None

    @cached_property
    def _special(self) -> set[int]:
        return {i for i, token in self.tokenizer.added_tokens_decoder.items() if str(token).strip()}

    def _prompt(self, prompt: Dialogue) -> Ids:
        if not isinstance(prompt, str):
            return self._ids(render(self.tokenizer, prompt, for_reply=True))
        return self._opened(self._ids(prompt)) or self._end

    def _mark(self, prompt: Dialogue, completion: Dialogue) -> Marked:
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            assert isinstance(prompt, list) and isinstance(completion, list)
            return self._mark_chat(prompt + completion, len(prompt))
        opening, whole = self._opened(self._ids(prompt)), self._opened(self._ids(prompt + completion))
        start = common_prefix(opening, whole)
        if start < len(opening):
            # A token merged across the prompt's end. Sampling will see the prompt's own tokens, so keep those.
            apart = opening + self._ids(completion)
            if self.tokenizer.decode(apart) == self.tokenizer.decode(whole):
                whole, start = apart, len(opening)
        whole = whole if len(whole) > start and whole[-1:] == self._end else whole + self._end
        return whole, list(range(max(start, 1), len(whole)))

    def _mark_chat(self, chat: Chat, first: int) -> Marked:
        """Finds each reply by what changes in the text when the reply does, which no user's text can imitate."""
        text = render(self.tokenizer, chat)
        ids, positions = self._ids(text), set[int]()
        for turn in range(first, len(chat)):
            if chat[turn]["role"] != "assistant":
                continue
            other = render(
                self.tokenizer, [*chat[:turn], {"role": "assistant", "content": SENTINEL}, *chat[turn + 1 :]]
            )
            start = common_prefix(text, other)
            end = max(start, len(text) - common_prefix(text[::-1], other[:start:-1]))
            if chat[turn]["content"].strip() not in text and not self._warned_of_loss:
                self._warned_of_loss = True
                log.warning(
                    "The chat template leaves out part of some replies, such as reasoning. That is not trained."
                )
            opened = render(self.tokenizer, chat[:turn], for_reply=True) if turn else text
            start = min(start, len(opened)) if text.startswith(opened) else start
            begin, stop = (common_prefix(self._ids(text[:place]), ids) for place in (start, end))
            closing = next((p for p in range(stop, len(ids))[:TOKENS_TO_TURN_END] if ids[p] in self._special), None)
            if closing is None and turn == len(chat) - 1:
                ids += self._end
                closing = len(ids) - 1
            positions.update(range(max(begin, 1), min(len(ids), (stop if closing is None else closing) + 1)))
        return ids, sorted(positions)

    def _fit(self, marked: list[Marked]) -> list[Tokens]:
        """A cut answer gets no end token, or the model would learn to stop in mid-sentence."""
        prompt = min((positions[0] for _, positions in marked if positions), default=0)
        dropped = self._prompt_to_drop(marked[0][0], max(len(ids) for ids, _ in marked), prompt)
        fitted = []
        for ids, positions in marked:
            kept = self._drop_start(ids, dropped)[: self.max_length]
            targets = [p - dropped for p in positions if p - dropped < len(kept)]
            fitted.append(predicting(kept, targets, cut=len(kept) < len(ids)))
        return fitted

    def _opened(self, ids: Ids) -> Ids:
        before = self.encoder.frame.before
        return ids if ids[: len(before)] == before else before + ids

    def _ids(self, text: str) -> Ids:
        return tuple(plain_ids(self.tokenizer, [text])[0])

    @property
    def _end(self) -> Ids:
        if self.encoder.end is None:
            raise DataError("The tokenizer has no EOS token, so a policy could not learn to stop.")
        return (self.encoder.end,)
