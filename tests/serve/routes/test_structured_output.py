"""Schemas, forced calls, penalties and `echo`, as clients ask for them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM

import templates
import tiny
from servers import call, client, scripted, serving, until

CHAT = {"model": "m", "messages": tiny.chat("Hi"), "reasoning_effort": "none", "seed": 0}
CALL = '<tool_call>\n{"name": "Pet", "arguments": {"kind": "owl"}}\n</tool_call>'


class Pet(BaseModel):
    kind: Literal["cat", "owl"]


class Place(BaseModel):
    indoors: bool


TOOLS = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Place)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return templates.model_folder("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as (port, model, _):
        yield port, model


def test_the_clients_parse_gets_its_class(server):
    api = client(server[0])
    assert all(choice.message.parsed for choice in api.chat.completions.parse(**CHAT, response_format=Pet, n=3).choices)
    assert api.responses.parse(model="m", input="Hi", reasoning={"effort": "none"}, text_format=Pet).output_parsed
    with api.chat.completions.stream(**CHAT, response_format=Pet) as stream:
        assert stream.get_final_completion().choices[0].message.parsed
    with scripted(server[1], '{"a": [1]} And so on.'):
        [choice] = api.chat.completions.create(**CHAT, response_format={"type": "json_object"}).choices
    assert (choice.message.content, choice.finish_reason) == ('{"a": [1]}', "stop")


def test_a_call_can_be_required_or_named(server):
    api, named = client(server[0]), {"type": "function", "function": {"name": "Place"}}
    for choice in api.chat.completions.parse(**CHAT, tools=TOOLS, tool_choice="required", n=3).choices:
        assert choice.finish_reason == "tool_calls" and choice.message.tool_calls[0].function.parsed_arguments
    [made] = api.chat.completions.parse(**CHAT, tools=TOOLS, tool_choice=named).choices[0].message.tool_calls
    assert isinstance(made.function.parsed_arguments, Place)
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "Pet"}, "reasoning": {"effort": "none"}}
    assert [item.name for item in api.responses.parse(model="m", input="Hi", **options).output] == ["Pet"]


def test_with_tools_and_a_format_the_model_chooses(server):
    port, model = server

    def reply(text, **options):
        with scripted(model, text + "<|im_end|>"):
            return client(port).chat.completions.parse(**CHAT, tools=TOOLS, **options).choices[0].message

    assert reply('{"indoors": true}', response_format=Place).parsed == Place(indoors=True)
    assert len(reply(f"{CALL}\n{CALL}", response_format=Place).tool_calls) == 2
    single = reply(f"Well.\n{CALL}\n{CALL}", parallel_tool_calls=False)
    assert (single.content, len(single.tool_calls)) == ("Well.", 1)
    assert reply("No need.").content == "No need."


def test_a_bad_schema_fails_alone_and_others_join_the_batch_unchanged(folder):
    gate, route = threading.Semaphore(0), "/v1/chat/completions"
    free = {"prompt": "a", "max_tokens": 30, "seed": 0, "frequency_penalty": 1, "logit_bias": {"70": 3}}
    bad = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"not": {"type": "string"}}}}
    with serving(folder, gate=gate) as (port, model, sizes), ThreadPoolExecutor(4) as pool:
        running = pool.submit(call, port, "/v1/completions", free)
        until(lambda: sizes)
        refused = pool.submit(call, port, route, CHAT | {"response_format": bad})
        forced = pool.submit(call, port, route, CHAT | {"tools": TOOLS, "tool_choice": "required"})
        echoed = pool.submit(
            call, port, "/v1/completions", {"prompt": "abc", "max_tokens": 0, "echo": True, "logprobs": 0}
        )
        until(lambda: call(port, "/health")[1]["waiting"] == 3)
        gate.release(10_000)
        assert (refused.result()[0], refused.result()[1]["error"]["param"]) == (400, "response_format")
        assert forced.result()[1]["choices"][0]["message"]["tool_calls"] and echoed.result()[0] == 200 and 2 in sizes
        [alone] = model.generate(
            ["a"], max_new_tokens=30, seed=0, temperature=1, frequency_penalty=1, logit_bias={70: 3}
        )
        assert running.result()[1]["choices"][0]["text"] == alone


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": 3}}}}]}, "tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "a.json"}}}, "response_format"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ],
)
def test_a_request_that_cannot_be_kept_gets_400(server, fields, param):
    status, answer = call(server[0], "/v1/chat/completions", CHAT | fields)
    assert (status, answer["error"]["param"]) == (400, param)


def test_a_text_takes_a_format_or_a_trainers_grammar(server):
    def complete(**fields):
        return call(server[0], "/v1/completions", {"prompt": "a", **fields})

    grammar = server[1].reader.grammar("", '{"const": 7}')
    as_format = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    for fields in ({"structured_outputs": {"grammar": grammar}}, {"response_format": as_format}):
        assert complete(**fields)[1]["choices"][0]["text"].strip() == "7"
    for foreign in ('start: A\nA: "a"', 'start: TEXT_0\nTEXT_0: TEXT_1*\nTEXT_1: TEXT_2*\nTEXT_2: "a"', "start: ("):
        assert complete(structured_outputs={"grammar": foreign})[1]["error"]["param"] == "structured_outputs"


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_prompts_logprobs(server, folder, max_tokens):
    body = {"prompt": [[70, 71, 72, 73], [70, 71, 80], [75]], "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    body |= {"temperature": 0, "return_token_ids": True}
    status, answer = call(server[0], "/v1/completions", body)
    assert status == 200 and answer["usage"]["completion_tokens"] == 3 * max_tokens
    plain, decode = AutoModelForCausalLM.from_pretrained(folder), server[1].backbone.tokenizer.decode
    for prompt, choice in zip(body["prompt"], answer["choices"], strict=True):
        ids, logprobs = prompt + choice["token_ids"], choice["logprobs"]
        expected = plain(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).detach()
        assert choice["text"].startswith(decode(prompt)) and logprobs["text_offset"][: len(prompt)] == [
            *range(len(prompt))
        ]
        assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(
            expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-5
        )
        assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == pytest.approx(
            expected.amax(1).tolist(), abs=1e-5
        )
    options = {"prompt": "abc", "echo": True, "logprobs": 0, "max_tokens": max_tokens, "temperature": 0}
    chunks = [chunk.choices[0] for chunk in client(server[0]).completions.create(model="m", stream=True, **options)]
    assert (
        "".join(chunk.text for chunk in chunks) == call(server[0], "/v1/completions", options)[1]["choices"][0]["text"]
    )
    assert sum(len(chunk.logprobs.tokens) for chunk in chunks) == 3 + max_tokens
