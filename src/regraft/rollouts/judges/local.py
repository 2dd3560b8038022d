"""A judge in this process. It writes nothing: its score is the probability of Yes against No, at one position."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from regraft.core.errors import DataError, ModelError, SettingsError
from regraft.core.media import NoMediaError, media_of, no_media_error
from regraft.core.tokens import Tokens, common_prefix, sequence_for_targets
from regraft.data.chats import TEMPLATE_INPUTS
from regraft.engine.devices import to_device
from regraft.generation.policy import Policy
from regraft.inputs.chat_template import template_source
from regraft.inputs.control_tokens import ControlTokens, escape
from regraft.inputs.tokenizer import plain_ids
from regraft.models.adapters.sharing import share_equal_weights
from regraft.models.by_name import open_frozen
from regraft.models.loading.source import Source
from regraft.rollouts.judges.question import Question, Verdict, make_question

# Small models tell good replies from bad ones by this, where their grades from 1 to 5 are at chance.
REQUEST = "Does the reply meet the rubric? Answer Yes or No."
ANSWERS = ("Yes", "yes", "No", "no")
MIN_READABLE = 0.5  # The share of a reply's characters that the judge's tokenizer must have tokens for.


class LocalJudge:
    def __init__(self, source: Source, rubric: str, policy: Policy) -> None:
        """It is loaded anew even if it is the policy's own checkpoint, and shares only weights that are frozen."""
        self.model = open_frozen(Policy, source, policy.placement, "A judge")
        share_equal_weights(self.model, policy, policy.placement.training)
        self._tokenizer = self.model.backbone.tokenizer
        self._has_template = bool(self._tokenizer.chat_template or self.model.backbone.processor)
        self._control = ControlTokens(self._tokenizer, "")
        empty = make_question(rubric, "", [{"role": "assistant", "content": ""}], ())
        try:
            variants = [self._encode(empty, answer).ids for answer in ANSWERS]
        except DataError as error:
            raise SettingsError(f"The judge {source.name} cannot take the rubric. {error}") from None
        # A space may be part of an answer's token, or a token before it.
        position = min(common_prefix(variants[0], ids) for ids in variants)
        self._answer_ids = [token for ids in variants for token in ids[position : position + 1]]
        self._tail_length = len(variants[0]) - position
        if len(self._answer_ids) < len(ANSWERS) or {*self._answer_ids[:2]} & {*self._answer_ids[2:]}:
            raise ModelError(f"{source.name} cannot be a judge: its tokenizer does not tell Yes from No.")

    def grade(self, questions: Sequence[Question]) -> list[Verdict]:
        encoded = list(map(self._sequence, questions))
        sequences = list(dict.fromkeys(entry for entry in encoded if isinstance(entry, Tokens)))
        scores: dict[Tokens, float] = {}
        if sequences:
            targets = dict.fromkeys(sequences, to_device([self._answer_ids], self.model.device))
            with self.model.inference():
                probabilities = self.model.head.map_logits(sequences, _probability_of_yes, targets)[:, 0, 0]
            scores = dict(zip(sequences, probabilities.tolist(), strict=True))
        return [Verdict(scores[entry]) if isinstance(entry, Tokens) else entry for entry in encoded]

    def _sequence(self, question: Question) -> Tokens | Verdict:
        """The sequence that ends just before the answer. It is never cut, since what is cut might decide that."""
        if not self._can_read(question.judged):
            return Verdict(None, "its tokenizer has no tokens for most of the reply")
        try:
            tokens = self._encode(question, ANSWERS[0])
        except NoMediaError:
            raise
        except DataError:
            return Verdict(None, f"the texts do not fit its context of {self.model.max_length:,} tokens")
        return replace(sequence_for_targets(tokens.ids, [len(tokens) - self._tail_length]), source=tokens.source)

    def _encode(self, question: Question, answer: str) -> Tokens:
        dialogues, message = self.model.dialogues, question.as_message(REQUEST)
        if self._has_template:
            if "enable_thinking" in template_source(self._tokenizer):
                message |= {TEMPLATE_INPUTS: {"enable_thinking": False}}
            return dialogues.prompts([[message, {"role": "assistant", "content": answer}]])[0]
        if media := media_of([message]):
            raise no_media_error("The judge", media[0].kind)
        text = message["content"] + ("" if dialogues.has_sources else f"\nAnswer: {answer}")
        ids, special = self._control.encode(escape(text, self._control.pattern)), self.model.encoder.special_tokens
        if not dialogues.has_sources:
            return dialogues.prompt_from_ids(special.before + ids)
        [target] = dialogues.answer("a", answer)
        prompt = dialogues.prompt_from_ids(special.before + ids + special.after)
        return prompt.with_ids((*target.ids, target.labels[-1]))

    def _can_read(self, text: str) -> bool:
        if self._tokenizer.unk_token_id is None or text.isascii():
            return True
        [ids] = plain_ids(self._tokenizer, [text])
        known = self._tokenizer.decode([token for token in ids if token != self._tokenizer.unk_token_id])
        return len("".join(known.split())) >= MIN_READABLE * len("".join(text.split()))


def _probability_of_yes(logits: Tensor, answer_ids: Tensor) -> Tensor:
    """[sequences, 1], from [sequences, vocabulary] and the ids of ANSWERS, [sequences, 4]."""
    return logits.gather(1, answer_ids).softmax(-1)[:, :2].sum(1, keepdim=True).clamp(max=1)
