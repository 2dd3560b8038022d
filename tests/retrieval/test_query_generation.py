"""Written queries are used again only if the same model would write them."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import regraft
from regraft.retrieval.query_generation import PROBE

from mock_servers import Proxy, listening

TEXTS = ["The owl sleeps.", "The owl hunts.", "The owl sings."]


def queries(writer, **settings):
    rows = regraft.mine("bm25", TEXTS, queries=writer, queries_prompt="{text}", **settings)
    return {row["query"] for row in rows}


def test_a_servers_queries_are_kept_only_after_a_failure_and_for_the_same_model(monkeypatch):
    replies = {"probe": "Why?", "query": "owl one"}

    def answer(route, body):
        reply = replies["probe" if body["messages"][0]["content"] == PROBE else "query"]
        return 200, {"choices": [{"message": {"content": reply}}]}

    def fail():
        with monkeypatch.context() as patch:
            patch.setattr("regraft.retrieval.query_generation._query_in", lambda reply: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                queries(url, queries_model="writer")

    with listening(Proxy(0, answer)) as port:
        url = f"http://127.0.0.1:{port}"
        fail()
        replies["query"] = "owl two"
        assert queries(url, queries_model="writer") == {"owl one"}
        assert queries(url, queries_model="writer") == {"owl two"}
        fail()
        replies.update(probe="How?", query="owl three")
        assert queries(url, queries_model="writer") == {"owl three"}


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json"])
def test_a_models_queries_are_kept_until_its_files_change(backbone, monkeypatch, name):
    shutil.copytree(backbone("llama", auto=AutoModelForCausalLM), "writer")
    replies = iter(["owl one", "owl two"])
    monkeypatch.setattr(regraft.Policy, "generate", lambda model, chats, **_: [next(replies)] * len(chats))
    assert queries("writer") == queries("writer") == {"owl one"}
    path, template = Path("writer", name), "Ask: {{ messages[0].content }}"
    change = {"chat_template": template} if "tokenizer" in name else {"eos_token_id": 5}
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if name.endswith("json") else template)
    assert queries("writer") == {"owl two"}
