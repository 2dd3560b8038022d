"""A real server on loopback, with OpenAI's own client."""

import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from transformers import AutoModelForSequenceClassification

import regraft

import tiny
from runs import COMMAND, close
from servers import call, client, serving, until

TEXTS = [row["positive"] for row in tiny.triplets(12)]


def test_embeddings_in_both_encodings(backbone):
    with serving(backbone("bert"), "task=embed", "model.prompts.query=q: ") as (port, model, _):
        embeddings = client(port).embeddings
        packed = embeddings.create(model="any", input=TEXTS)
        close([item.embedding for item in packed.data], model.embed(TEXTS))
        assert packed.usage.prompt_tokens == sum(map(len, model.tokenize(TEXTS, None)))
        plain = embeddings.create(
            model="any", input="a", encoding_format="float", dimensions=8, extra_body={"role": "query"}
        )
        close(plain.data[0].embedding, model.embed("a", "query", dimensions=8))
        assert [entry.id for entry in client(port).models.list()] == ["tiny"]
        assert embeddings.with_raw_response.create(model="any", input="a " * 999).headers["x-regraft-inputs-cut"] == "1"


def test_waiting_requests_are_merged_and_the_queue_is_bounded(backbone):
    gate = threading.Event()
    with serving(backbone("bert"), "task=embed", "serve.max_queue=11", gate=gate) as (port, model, sizes):
        with ThreadPoolExecutor(12) as pool:
            answers = [pool.submit(call, port, "/v1/embeddings", {"input": TEXTS[0]})]
            until(lambda: sizes)
            answers += [pool.submit(call, port, "/v1/embeddings", {"input": text}) for text in TEXTS[1:]]
            until(lambda: call(port, "/health")[1]["waiting"] == 11)
            assert call(port, "/v1/embeddings", {"input": "one more"})[0] == 429
            gate.set()
        assert sizes == [1, 11]
        close([answer.result()[1]["data"][0]["embedding"] for answer in answers], [model.embed(text) for text in TEXTS])


def test_a_bad_request_names_its_field(backbone):
    with serving(backbone("bert"), "task=embed", "serve.max_inputs=3", "serve.max_body_bytes=2000") as (port, _, _):
        for body, status, field in [
            ({}, 400, "input"),
            ({"input": []}, 400, "input"),
            ({"input": [[1, 2]]}, 400, "input"),
            ({"input": "a", "dimensions": 999}, 400, "dimensions"),
            ({"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
            ({"input": "a", "pooling": "max"}, 400, "pooling"),
            ({"input": ["a"] * 4}, 413, "input"),
            ({"input": "a" * 2000}, 413, None),
            (iter([b" " * 1500] * 2), 413, None),
            (b"{not json", 400, None),
            (b'{"input":' + b"[" * 900 + b"]" * 900 + b"}", 400, None),
        ]:
            code, answer = call(port, "/v1/embeddings", body)
            assert (code, answer["error"]["param"]) == (status, field)
            assert status == 413 or (field or "body") in answer["error"]["message"]
        assert "check_embedding_ctx_length=False" in str(call(port, "/v1/embeddings", {"input": [[1, 2]]}))
        status, answer = call(port, "/score", {"input": "a"})
        assert status == 404 and "/v1/embeddings" in answer["error"]["message"]


def test_rerank_and_score(backbone):
    folder = backbone("llama", auto=AutoModelForSequenceClassification, num_labels=1)
    with serving(folder, "task=rerank") as (port, model, _):
        body = {"query": "cat", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3, "return_documents": True}
        results, scores = call(port, "/v1/rerank", body)[1]["results"], model.score([("cat", t) for t in TEXTS])
        assert [result["index"] for result in results] == np.argsort(-scores)[:3].tolist()
        close(results[0]["relevance_score"], 1 / (1 + np.exp(-scores.max())))
        assert results[0]["document"]["text"] == TEXTS[scores.argmax()]
    with serving(folder) as (port, model, _):
        items = ["a text", tiny.chat("hi", "hello")]
        close(call(port, "/score", {"input": items})[1]["scores"], model.score(items))


def test_predict():
    rows = [{name: row[name] for name in ("size", "animal", "liked")} for row in tiny.table(40)]
    regraft.train(task="tabular", data={"train": rows}, output_features="liked", train={"max_steps": 2}, output="run")
    with serving("run") as (port, model, _):
        predictions = call(port, "/predict", {"rows": rows})[1]["predictions"]
        close([row["liked_probability"] for row in predictions], model.predict(rows)["liked_probability"])
        status, answer = call(port, "/predict", {"rows": [rows[0], rows[1] | {"size": "large"}]})
        assert status == 400 and "Row 2: 'size'" in answer["error"]["message"]


def test_the_command_asks_for_its_key_and_finishes_accepted_requests_on_sigterm(backbone, cli):
    words = "serve", backbone("bert"), "task=embed"
    environment = os.environ | {"REGRAFT_API_KEY": "secret"}
    with subprocess.Popen(
        [*COMMAND, *words, "--port", "0"], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = int(re.match(r"Serving http://127.0.0.1:(\d+)", process.stderr.readline())[1])
            with pytest.raises(openai.AuthenticationError):
                client(port, "wrong").embeddings.create(model="any", input="a")
            assert [model.id for model in client(port, "secret").models.list()] == [Path(words[1]).name]
            assert "Cannot listen" in cli(*words, "--port", port)[2]
            with ThreadPoolExecutor(4) as pool:
                texts = [f"{i} {TEXTS[0]} " * 4 for i in range(2000)]
                answers = [
                    pool.submit(client(port, "secret").embeddings.create, model="any", input=texts) for _ in range(4)
                ]
                until(lambda: call(port, "/health")[1]["waiting"] == 3)
                process.terminate()
            assert [len(answer.result().data) for answer in answers] == [2000] * 4
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
