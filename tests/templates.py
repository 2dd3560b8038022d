"""The chat templates that TRL bundles, each on a byte tokenizer that has the template's own control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
CONTROL = re.compile(
    r"<\|[^<>\s']+\|?>|<[a-z_]+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|\[gMASK\]"
    r"|</?(?:think|tool_call|tool_response|start_of_turn|end_of_turn|end_of_utterance|assistant|sop|s)>"
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name."},
                "days": {"type": "integer", "description": "How far ahead."},
            },
            "required": ["city"],
        },
    },
}


def tokenizer(template, controls=None):
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant") if "'<|' +" in template]
    found = [token for token in CONTROL.findall(template) if not re.search(r"[{}+]", token)]
    made.add_special_tokens(["<eos>", "<bos>", *sorted({*found, *roles} if controls is None else controls)])
    return PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<eos>", bos_token="<bos>", chat_template=template)


def bundled(name):
    return tokenizer((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))


def model_folder(name, folder):
    """A tiny random model with a bundled template. Its vocabulary is padded, as real ones are."""
    (made := bundled(name)).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": made.bos_token_id, "eos_token_id": made.eos_token_id}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(made) + 11, **sizes, **ends)).save_pretrained(folder)
    return str(folder)


def call(city, number=1, **more):
    return {
        "id": f"call0000{number}",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": city, **more}},
    }


def user(text):
    return {"role": "user", "content": text}


def reply(text="", **more):
    return {"role": "assistant", "content": text, **more}


def result(text, number=1):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": text}


CHATS = {
    "system prompt": [{"role": "system", "content": "Be brief."}, user("First?"), reply("One.")],
    "several turns": [user("First?"), reply("One."), user("Second?"), reply("Two."), user("Third?"), reply("Three.")],
    "reasoning": [
        user("First?"),
        reply("One.", reasoning_content="Hmm."),
        user("Second?"),
        reply("Two.", reasoning_content="Well."),
    ],
    "tool call": [user("Wet?"), reply(tool_calls=[call("Oslo", days=2)]), result("17 mm"), reply("Yes.")],
    "two calls": [
        *(user("Wet?"), reply(tool_calls=[call("Oslo", days=2), call("Bergen", 2)])),
        *(result("17 mm"), result("40 mm", 2), reply("Yes."), user("Sure?"), reply("Quite.")),
    ],
}
