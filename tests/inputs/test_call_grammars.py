"""In each format of the bundled templates, a grammar takes what the template writes, and all that it allows parses."""

import json

import jsonschema
import numpy as np
import pytest

from regraft.core.errors import SettingsError
from regraft.data.chats import with_template_inputs
from regraft.generation.matcher import Vocabulary
from regraft.inputs.completions import PolicyEncoder
from regraft.inputs.lark import check_foreign
from regraft.inputs.replies import ReplyReader, ToolChoice
from regraft.inputs.text import TextEncoder

import templates
from templates import call, reply, user

USUAL = ["qwen3", "qwen3_5_think", "llama3_1", "gptoss", "lfm2_2_5_v4"]
OTHERS = ["deepseekv4_1_flash", "glm5", "inkling", "laguna", "lfm2_2_5", "qwen2_5"]
OTHERS += ["lfm2_2_5_vl_v2", "muse_spark", "nemotron_3_nano", "olmo3_instruct", "qwen3_coder", "qwen3_thinking_2507"]
OTHERS += ["gemma4_v5", "glm4moe", "mistral_medium_3_5"]
FORMATS = [*USUAL, *(pytest.param(name, marks=pytest.mark.thorough) for name in OTHERS)]
ANSWER = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
BOOK = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "seat": {"$ref": "#/$defs/Seat"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
        "legs": {"type": "array", "items": {"$ref": "#/$defs/Leg"}, "maxItems": 2},
        "paid": {"type": "boolean"},
    },
    "required": ["seat", "legs"],
    "$defs": {
        "Seat": {"type": "string", "enum": ["aisle", "window"]},
        "Leg": {"type": "object", "properties": {"km": {"type": "integer", "minimum": 1, "maximum": 9}}},
    },
}
TOOLS = {"weather": templates.WEATHER["function"]["parameters"], "book": BOOK, "book_none": {}}


class Replies:
    def __init__(self, name, tokenizer=None):
        self.tokenizer = tokenizer or templates.bundled(name)
        self.dialogues = PolicyEncoder(
            TextEncoder(self.tokenizer, 9999, False, None), {}, [self.tokenizer.eos_token_id]
        )
        self.reader, self.ends = ReplyReader(self.dialogues, True), tuple(self.dialogues.end_tokens)
        self.vocabulary = Vocabulary(self.tokenizer, len(self.tokenizer), self.ends, ())
        tools = [{"name": name, "description": "", "parameters": TOOLS[name], "strict": True} for name in TOOLS]
        self.chat = with_template_inputs([user("Wet?")], tools)

    def takes(self, grammar, message):
        turns, matcher = self.dialogues.turns, self.vocabulary.matcher(check_foreign(grammar))
        text = turns.reply(self.chat, message, turns.generation_prompt(self.chat))
        return all(matcher.consume(token, False) for token in self.dialogues.template.tokens.encode(text))

    def walk(self, grammar, seed):
        """A random reply. Tokens that close things are likelier, so that it ends."""
        rng, matcher, ids = np.random.default_rng(seed), self.vocabulary.matcher(grammar), []
        texts = self.tokenizer.batch_decode([[token] for token in range(self.vocabulary.size)])
        weights = np.array([20.0 if len(text) > 1 or text in "\"',]})< " else 1.0 for text in texts])
        while not ids or ids[-1] not in self.ends:
            allowed = matcher.allowed()
            # Free text that only a spelled tag ends would never end by chance.
            script = self._closing(matcher) if allowed.sum() > 100 and rng.random() < 0.2 else []
            for token in script or [rng.choice(len(weights), p=allowed * weights / (allowed * weights).sum())]:
                ids.append(int(token))
                assert matcher.consume(ids[-1], False) and len(ids) < 3000
        return self.reader.message(self.chat, self.tokenizer.decode(ids[:-1]))

    def _closing(self, matcher):
        tags = [self.dialogues.template.tokens.encode(tag) for tag in self._tags]
        return next((tag for tag in tags if matcher._state.validate_tokens(list(tag)) == len(tag)), [])

    @property
    def _tags(self):
        form = self.reader._format({}, self.chat)._calls
        return [] if form.quote else [form.delimiter[: form.delimiter.index(">") + 1]]


def check_calls(message):
    for made in message["tool_calls"]:
        jsonschema.validate(made["function"]["arguments"], TOOLS[made["function"]["name"]])
    return [made["function"]["name"] for made in message["tool_calls"]]


@pytest.mark.parametrize("name", FORMATS)
def test_a_grammar_takes_what_the_template_writes(name):
    replies = Replies(name)
    grammar = lambda *arguments: replies.reader.grammar(replies.chat, *arguments)  # noqa: E731
    free, forced, either = grammar(None, ToolChoice()), grammar(None, ToolChoice(True)), grammar(json.dumps(ANSWER))
    thought = {"reasoning_content": "Hm."} if replies.reader._format({}, replies.chat)._thought_tags else {}
    empty = {"id": "call00003", "type": "function", "function": {"name": "book_none", "arguments": {}}}
    for message, expected in [
        (reply(tool_calls=[call("Oslo <1>", days=2)]), [True, True, True]),
        (reply(tool_calls=[empty]), [True, True, True]),
        (reply(tool_calls=[call("Oslo", days="two")]), [False, False, False]),
        (reply('{"name": "Ann"}', **thought), [name != "llama3_1", False, True]),
        (reply("It is wet.", **thought), [True, False, False]),
    ]:
        assert [replies.takes(one, message) for one in (free, forced, either)] == expected, message
    if name not in ("llama3_1", "gptoss"):  # These write one call at most.
        two = reply(tool_calls=[empty, call("Oslo")])
        assert replies.takes(free, two) and not replies.takes(grammar(None, ToolChoice(parallel=False)), two)


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_a_grammar_allows_parses_and_obeys(name):
    replies, called = Replies(name), set()
    forced = replies.reader.grammar(replies.chat, None, ToolChoice(True))
    named = replies.reader.grammar(replies.chat, None, ToolChoice(True, "book", False))
    either = replies.reader.grammar(replies.chat, json.dumps(ANSWER))
    for seed in range(8):
        called.update(check_calls(replies.walk(forced, seed)))
        assert check_calls(replies.walk(named, seed)) == ["book"]
        message = replies.walk(either, seed)
        check_calls(message) if "tool_calls" in message else jsonschema.validate(json.loads(message["content"]), ANSWER)
    assert len(called) > 1


def test_tags_that_are_no_tokens_are_held_to_as_well():
    source = (templates.FOLDER / "qwen3.jinja").read_text(encoding="utf-8")
    replies = Replies("", templates.tokenizer(source, ["<|im_start|>", "<|im_end|>"]))
    free, answer = (replies.reader.grammar(replies.chat, schema, ToolChoice()) for schema in (None, json.dumps(ANSWER)))
    assert replies.takes(free, reply("Let me see.", tool_calls=[call("Oslo")], reasoning_content="Hm."))
    assert not replies.takes(free, reply("Let me see.", tool_calls=[call(1)]))
    assert replies.takes(answer, reply('{"name": ""}', reasoning_content="Is 1 < 2?"))


def test_what_a_format_cannot_enforce_is_refused_only_for_a_strict_tool():
    replies, parameters = Replies("qwen3_coder"), {"properties": {"day": {"type": "string", "format": "date"}}}
    loose, strict = (
        with_template_inputs([user("Hi")], [{"name": "f", "parameters": parameters, "strict": is_strict}])
        for is_strict in (False, True)
    )
    assert replies.reader.grammar(loose, None, ToolChoice()) is None
    assert replies.reader.grammar(loose, None, ToolChoice(True))
    with pytest.raises(SettingsError, match="`format` in day of f"):
        replies.reader.grammar(strict, None, ToolChoice())
