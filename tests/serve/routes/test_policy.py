"""A policy's routes: tokens as they come, and requests that join and leave a running batch."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft.core.errors import RunError
from regraft.generation.decoders import decoder
from regraft.generation.sampling import sample_tokens

import tiny
from servers import call, client, serving, until

CHAT, ROUTE = tiny.chat("the cat"), "/v1/chat/completions"
TEMPLATE = (
    "{% if messages[0].role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}{{ mood }}" + tiny.CHAT_TEMPLATE
)


@pytest.fixture
def folder(backbone):
    return lambda kind="llama": backbone(kind, auto=AutoModelForCausalLM, tokenizer_options={"chat_template": TEMPLATE})


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_an_answer_equals_generate_whole_or_streamed(folder, kind):
    with serving(folder(kind), "rollout.max_new_tokens=12", "rollout.temperature=0") as (port, model, _):
        create, [expected] = client(port).chat.completions.create, model.generate([CHAT], max_new_tokens=12)
        answer = create(model="any", messages=CHAT)
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected, "length")
        *chunks, last = create(model="any", messages=CHAT, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
        assert len(chunks) == last.usage.completion_tokens == answer.usage.completion_tokens == 12
        options, more = (
            {"temperature": 1, "seed": 3, "stop": ["at", "e"]},
            {"top_k": 40, "chat_template_kwargs": {"mood": "calm"}},
        )
        texts = ["", ""]
        for chunk in create(model="any", messages=CHAT, n=2, max_tokens=30, stream=True, **options, extra_body=more):
            texts[chunk.choices[0].index] += chunk.choices[0].delta.content
        assert texts == model.generate([CHAT] * 2, max_new_tokens=30, **options, **more)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "bloom"])
def test_requests_join_a_running_batch_and_get_what_they_would_alone(folder, kind, monkeypatch):
    gate, asked = (
        threading.Semaphore(0),
        [("a", 40, 0), ("the owl is in the barn " * 3, 5, 1), ("b", 20, 0.5), ("c c", 9, 0)],
    )
    with serving(folder(kind), gate=gate) as (port, model, sizes), ThreadPoolExecutor(5) as pool:
        monkeypatch.setattr(decoder, "CACHE_GROWTH", 7)
        create, answers = client(port).completions.create, []
        for prompt, most, temperature in asked:
            answers.append(
                pool.submit(create, model="m", prompt=prompt, max_tokens=most, temperature=temperature, seed=1)
            )
            until(lambda: sizes and (len(answers) == 1 or call(port, "/health")[1]["waiting"]))
            gate.release()
            until(lambda: len(sizes) > len(answers))
        refused = pool.submit(
            client(port).chat.completions.create, model="m", messages=[{"role": "tool", "content": "x"}]
        )
        gate.release(8)
        assert "no tools" in str(refused.exception(30)) and answers[1].result(30) and not answers[0].done()
        gate.release(1000)
        texts = [answer.result().choices[0].text for answer in answers]
        assert sizes[:5] == [1, 1, 2, 3, 4] and sizes[-1] == 1
        monkeypatch.undo()
        assert texts == [model.generate([p], max_new_tokens=n, temperature=t, seed=1)[0] for p, n, t in asked]


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_whose_client_has_gone_is_dropped(folder, stream):
    gate = threading.Semaphore(2)
    with serving(folder(), "rollout.temperature=0", gate=gate) as (port, _, sizes):
        running, waiting = (HTTPConnection("127.0.0.1", port) for _ in range(2))
        running.request("POST", ROUTE, json.dumps({"messages": CHAT, "max_tokens": 100, "stream": stream}))
        until(lambda: len(sizes) == 3)
        if stream:
            response = running.getresponse()
            assert response.readline().startswith(b"data: ")  # Long before its end.
            response.close()
        running.close()
        waiting.request("POST", ROUTE, json.dumps({"messages": CHAT}))
        until(lambda: call(port, "/health")[1]["waiting"] == 1)
        waiting.close()
        until(lambda: call(port, "/health")[1]["waiting"] == 0)
        gate.release(1000)
        assert call(port, ROUTE, {"messages": CHAT, "max_tokens": 1})[0] == 200
        assert sizes == [1] * 4


def test_requests_that_wait_for_room_count_as_queued_and_outlast_a_batch_that_fails(folder, monkeypatch):
    def fail_once(*arguments):
        monkeypatch.setattr(decoder, "sample_tokens", sample_tokens)
        raise RunError("No memory.")

    gate, body = threading.Semaphore(0), {"prompt": "a", "max_tokens": 20, "temperature": 0}
    with serving(folder(), "max_tokens=1", "serve.max_queue=2", gate=gate) as (port, _, sizes):
        with ThreadPoolExecutor(3) as pool:
            answers = [pool.submit(call, port, "/v1/completions", body)]
            until(lambda: sizes)
            answers += [pool.submit(call, port, "/v1/completions", body) for _ in range(2)]
            until(lambda: call(port, "/health")[1]["waiting"] == 2)
            gate.release(2)  # The sampler has now queued both.
            until(lambda: len(sizes) == 3)
            assert call(port, "/v1/completions", body)[0] == 429
            monkeypatch.setattr(decoder, "sample_tokens", fail_once)
            gate.release(1000)
        assert [answer.result()[0] for answer in answers] == [500, 200, 200] and set(sizes) == {1}


def test_token_ids_go_in_and_log_probabilities_come_out(folder):
    with serving(folder()) as (port, _, _):
        prompts, plain = [[5, 9, 200], [7]], AutoModelForCausalLM.from_pretrained(folder())
        options = {
            "max_tokens": 4,
            "temperature": 0.7,
            "seed": 0,
            "logprobs": 2,
            "extra_body": {"return_token_ids": True},
        }
        for prompt, choice in zip(
            prompts, client(port).completions.create(model="m", prompt=prompts, **options).choices, strict=True
        ):
            expected = (
                plain(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1] / 0.7
            ).log_softmax(-1)
            assert choice.logprobs.token_logprobs == pytest.approx(
                expected[range(len(expected)), choice.token_ids].tolist(), abs=1e-4
            )
            assert choice.prompt_token_ids == prompt
        [choice] = (
            client(port)
            .chat.completions.create(
                model="m", messages=CHAT, max_tokens=3, temperature=0, logprobs=True, top_logprobs=2
            )
            .choices
        )
        assert [(entry.logprob, 2) for entry in choice.logprobs.content] == [
            (entry.top_logprobs[0].logprob, len(entry.top_logprobs)) for entry in choice.logprobs.content
        ]
        for prompt, message in [([320], "from 0 to 319"), ([5] * 160, "no room"), ([], "prompt"), ([[]], "prompt")]:
            with pytest.raises(openai.BadRequestError, match=message):
                client(port).completions.create(model="m", prompt=prompt)


def test_fields_that_are_null_or_change_nothing_are_taken_and_others_are_refused(folder):
    neutral = {
        "frequency_penalty": 0.0,
        "logit_bias": {},
        "response_format": {"type": "text"},
        "store": False,
        "n": None,
    }
    neutral |= {
        "tools": None,
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "stop_token_ids": [],
        "temperature": 1e-45,
        "top_k": -1,
        "audio": None,
        "logprobs": False,
    }
    with serving(folder(), "rollout.max_new_tokens=2") as (port, _, _):
        assert call(port, ROUTE, {"messages": [CHAT[0] | {"name": None}], **neutral})[0] == 200
        for field, value in [
            ("frequency_penalty", 3),
            ("min_tokens", 1),
            ("response_format", {"type": "json_schema"}),
            ("tool_choice", "required"),
            ("reasoning_effort", "low"),
            ("top_logprobs", 2),
        ]:
            status, answer = call(port, ROUTE, {"messages": CHAT, field: value})
            assert (status, answer["error"]["param"]) == (400, field)
        for more in (
            {"tools": [{"name": "f"}]},
            {"chat_template_kwargs": {"chat_template": "x"}},
            {"messages": [{}]},
            {"messages": [CHAT[0] | {"template_inputs": 3}]},
            {"tools": [{"name": "f", "parameters": [1]}]},
        ):
            assert call(port, ROUTE, {"messages": CHAT} | more)[0] == 400
