"""A key is in no file, report, tracker or message, and goes only to the host that it is for."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import regraft
from regraft.core import redaction
from regraft.core.redaction import hide, with_references
from regraft.rollouts.episodes import Episode, Toolbox
from regraft.rollouts.settings import TurnSettings, WithTools

import tiny
from recipes import assignments, recipe
from servers import call, serving

KEY, NEW_KEY = "made-up-first-key", "made-up-second-key"  # Nothing but their names tells that they are keys.
JUDGE = """
def grade(completions, api_key, log_extra):
    open("keys.txt", "a").write(api_key + " ")
    log_extra("request", [f"sent {api_key}"] * len(completions))
    return [float(len(text)) for text in completions]

def failing(completions, api_key):
    raise RuntimeError(f"Incorrect key provided: {api_key}")

def scaled(chosen, rejected, api_key):
    return rejected - chosen
"""


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())
    Path("judge.py").write_text(JUDGE)


def holding(key, folder="run"):
    return [str(path) for path in Path(folder).rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def grpo(backbone, key, function="grade"):
    rewards = f"[{{function: judge.py:{function}, options: {{api_key: {key}}}}}]"
    return assignments(recipe("grpo", backbone) | {"rewards": rewards, "output": "run", "train.max_steps": 1})


def test_a_rewards_key_is_in_no_file_or_message_and_may_change(backbone, cli, monkeypatch):
    first = cli("train", *grpo(backbone, KEY))
    second = cli("train", *grpo(backbone, NEW_KEY), "train.max_steps=2")
    assert first[0] == second[0] == 0 and "Resuming" in second[2]
    assert set(Path("keys.txt").read_text().split()) == {KEY, NEW_KEY}
    for key in (KEY, NEW_KEY):
        assert not holding(key) and key not in repr((first, second))
    variable = "REGRAFT_REWARDS_0_OPTIONS_API_KEY"
    code, _, err = cli("train", "run/recipe.yaml", "train.max_steps=3")
    assert code == 2 and variable in err
    monkeypatch.setenv(variable, "third-key")
    assert cli("train", "run/recipe.yaml", "train.max_steps=3")[0] == 0
    assert "third-key" in Path("keys.txt").read_text() and not holding("third-key")


def test_a_loss_functions_key_is_in_no_file(backbone):
    for steps, key in enumerate((KEY, NEW_KEY), 1):
        loss = {"function": "judge.py:scaled", "options": {"api_key": key}}
        regraft.train(**recipe("reward", backbone) | {"train.max_steps": steps}, loss=loss, output="run")
        assert not holding(key)


def test_no_tracker_gets_a_key(backbone, cli, monkeypatch):
    import wandb

    init, asked = wandb.init, []
    monkeypatch.setattr(wandb, "init", lambda **options: asked.append(options) or init(**options))
    monkeypatch.setattr(wandb.setup().settings, "x_disable_meta", False)
    assert cli("train", *grpo(backbone, KEY), "train.trackers=wandb,mlflow")[0] == 0
    assert KEY in " ".join(sys.argv) and asked[0]["settings"]["x_disable_meta"]
    assert holding(KEY, ".") == ["keys.txt"] and Path("mlflow.db").exists()


def test_a_key_that_an_earlier_release_stored_stops_no_resume_and_leaves_its_report(backbone, cli):
    assert cli("train", *grpo(backbone, KEY))[0] == 0
    for path in (Path("run/run.json"), Path("run/recipe.yaml")):
        text = path.read_text().replace("${REGRAFT_REWARDS_0_OPTIONS_API_KEY}", KEY)
        path.write_text(text.replace('"format": 2', '"format": 1').replace("format 2", "format 1"))
    redaction._remembered.clear()
    assert cli("report", "run", "-o", "old.html")[0] == 0 and KEY not in Path("old.html").read_text()
    assert cli("train", *grpo(backbone, NEW_KEY), "train.max_steps=2")[0] == 0
    assert not holding(KEY)


def test_an_error_that_quotes_a_key_is_shown_without_it(backbone, cli):
    code, _, err = cli("train", *grpo(backbone, KEY, "failing"))
    assert code == 2 and "Incorrect key provided: <secret>" in err
    redaction._remembered.clear()
    code, _, err = cli(
        "train", *grpo(backbone, KEY), f"rewards=[{{function: judge.py:grade, weight: {{api_key: {KEY}}}}}]"
    )
    assert code == 2 and "made-up" not in err


@pytest.mark.parametrize("source", ["os.environ['WEATHER_API_KEY']", "SERVICE_PASSWORD", "'sk-' + 'a1' * 12"])
@pytest.mark.parametrize("action", ["raise OSError", "return"])
def test_a_key_in_a_tools_error_reaches_neither_the_model_nor_the_log(monkeypatch, caplog, source, action):
    monkeypatch.setenv("WEATHER_API_KEY", KEY)
    code = f'import os\nSERVICE_PASSWORD = "{NEW_KEY}"\ndef ask():\n    "Asks."\n    {action}("401 for " + {source})\n'
    Path("tools.py").write_text(code)
    toolbox = Toolbox(WithTools(tools="tools.py:ask"), TurnSettings())
    episode, request = (
        Episode(toolbox, toolbox.worker(None, 0), 1, ["ask"]),
        {"id": "1", "function": {"name": "ask", "arguments": {}}},
    )
    told = episode.step({"tool_calls": [request]}).messages[0]["content"]
    is_data = action == "return" and "sk-" in source  # A result that only looks like a key may be the task's own.
    assert ("401 for <secret>" in told) != is_data
    assert not any(key in caplog.text for key in (KEY, NEW_KEY, "a1a1"))


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({"apiKey": "abc"}, {"apiKey": "${REGRAFT_APIKEY}"}),
        ({"headers": {"X-Api-Key": "abc"}}, {"headers": {"X-Api-Key": "${REGRAFT_HEADERS_X_API_KEY}"}}),
        ({"api_keys": ["a", "b"]}, {"api_keys": ["${REGRAFT_API_KEYS_0}", "${REGRAFT_API_KEYS_1}"]}),
        ({"token": "9f86d081884c7d65"}, {"token": "${REGRAFT_TOKEN}"}),
        ({"judge": "sk-proj-" + "aB3" * 9}, {"judge": "${REGRAFT_JUDGE}"}),
        ({"url": "postgres://me:me@localhost/me"}, {"url": "postgres://me:${REGRAFT_URL}@localhost/me"}),
        ({"url": "http://localhost/?key=9f86d081884c7d65&a=1"}, {"url": "http://localhost/?key=${REGRAFT_URL}&a=1"}),
        ({"password": 8812736455}, {"password": "${REGRAFT_PASSWORD}"}),
        (
            {"PGPASSWORD": "a", "db_pass": "9f86d081884c"},
            {"PGPASSWORD": "${REGRAFT_PGPASSWORD}", "db_pass": "${REGRAFT_DB_PASS}"},
        ),
        ({"url": "https://9f86d081884c7d65@localhost/a.git"}, {"url": "https://${REGRAFT_URL}@localhost/a.git"}),
        ({"url": "https://hooks.localhost/T0/B0/9f86d081884c"}, {"url": "https://hooks.localhost/${REGRAFT_URL}"}),
        ({"answer_key": "solution", "eos_token": "</s>", "stop_token": "<|end_of_turn_1|>", "max_tokens": 5}, None),
        ({"model": "runs/task-specific-model-2024-large", "url": "http://localhost:8000/a@b"}, None),
        ({"template": "Basic arithmetic. Answer key: {solution}", "file": "hf_dataset_of_reviews.jsonl"}, None),
    ],
)
def test_a_secret_is_known_by_its_name_place_or_prefix_and_nothing_else_is_taken_for_one(options, stored):
    assert with_references(options) == (stored or options) == with_references(stored or options)
    if stored is None:
        assert hide(json.dumps(options)) == json.dumps(options)


def test_a_key_is_hidden_as_repr_and_json_write_it():
    key = "made\\up'é-key"
    redaction.remember({"api_key": key})
    assert hide(f"{key!r} {json.dumps(key)}") == '"<secret>" "<secret>"'


def test_an_export_holds_no_text_of_a_functions_options(backbone):
    Path("judge.py").write_text("def scaled(chosen, rejected, login, by):\n    return by * (rejected - chosen)\n")
    loss = {"function": "judge.py:scaled", "options": {"login": KEY, "by": 2}}
    regraft.train(**recipe("reward", backbone) | {"train.max_steps": 1}, loss=loss, output="run")
    regraft.export("run", "out")
    assert not holding(KEY, "out") and "by: 2" in Path("out/README.md").read_text()


def test_a_search_stores_no_key(backbone):
    rewards = [[{"function": "judge.py:grade", "options": {"api_key": key}}] for key in (KEY, NEW_KEY)]
    settings = recipe("grpo", backbone) | {"train.max_steps": 1, "output": "run", "trials": 1}
    with pytest.raises(regraft.SettingsError, match="holds a secret"):
        regraft.tune(**settings, space={"rewards": rewards})
    regraft.tune(**settings | {"rewards": rewards[0]}, space={"train.learning_rate": [1e-3]})
    assert Path("run/best.yaml").exists() and not holding(KEY)


@contextmanager
def query_server():
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            keys.append(self.headers.get("authorization"))
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "the cat"}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", keys
        server.shutdown()


def test_the_key_of_ones_own_server_is_not_sent_to_the_one_that_writes_queries(monkeypatch):
    documents = [{"text": row["positive"]} for row in tiny.triplets(3)]
    monkeypatch.setenv("REGRAFT_API_KEY", KEY)
    with query_server() as (url, keys):
        regraft.mine("bm25", documents, queries=url, queries_model="a")
        monkeypatch.setenv("REGRAFT_QUERIES_API_KEY", NEW_KEY)
        regraft.mine("bm25", documents, queries=url, queries_model="b")
    assert list(dict.fromkeys(keys)) == [None, f"Bearer {NEW_KEY}"]


@pytest.mark.parametrize("public", [False, True])
def test_with_no_key_the_server_answers_no_page_of_another_site(backbone, public):
    with serving(backbone("bert"), "task=embed", f"serve.public={public}") as (port, _, _):
        for headers, status in [
            ({}, 200),
            ({"host": f"localhost:{port}", "origin": f"http://localhost:{port}"}, 200),
            ({"origin": "http://other.invalid"}, 403),
            ({"origin": "null"}, 403),
            ({"host": "other.invalid", "origin": "http://other.invalid"}, 200 if public else 403),
            ({"host": "127.0.0.1.other.invalid"}, 200 if public else 403),
        ]:
            assert call(port, "/v1/embeddings", {"input": "a"}, **headers)[0] == status
            assert call(port, "/v1/models", **headers)[0] == status


def test_with_no_key_the_server_does_not_listen_beyond_the_machine(backbone, cli, monkeypatch):
    monkeypatch.delenv("REGRAFT_API_KEY", raising=False)
    code, _, err = cli("serve", backbone("llama", auto=AutoModelForCausalLM), "--host", "0.0.0.0", "--port", "0")
    assert code == 2 and "serve.public=true" in err
