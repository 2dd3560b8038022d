"""A prompt is read whole or refused, a reply runs to its end, and sampling again gives a new sample."""

import io
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.core.errors import DataError
from regraft.engine.parallel.world import World

import templates
import tiny
from runs import train
from servers import call, serving

LM = {"auto": AutoModelForCausalLM}
CONTEXT = 400
ROWS = [{"prompt": "a", "completion": "b"}]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """It has a token for each byte, and writes `a` until its context is full."""
    folder, tokenizer = tmp_path_factory.mktemp("endless"), templates.tokenizer("")
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    network = tiny.network("llama", AutoModelForCausalLM, max_position_embeddings=CONTEXT, num_hidden_layers=1, **ids)
    with torch.no_grad():
        network.lm_head.weight.zero_()
        network.model.embed_tokens.weight[:, 0] = 50
        network.lm_head.weight[tokenizer.convert_tokens_to_ids("a"), 0] = 10
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def predicted(cli, model, rows, *settings):
    code, out, errors = cli("predict", model, tiny.write_jsonl(Path("ask.jsonl"), rows), *settings)
    return [json.loads(line) for line in out.splitlines()] if code == 0 else errors


def test_a_prompt_that_fits_is_read_whole_and_one_that_cannot_is_refused(endless):
    model = regraft.load(endless)
    for settings in ({}, {"max_new_tokens": 1000}):
        [(_, completion)] = model.completions(["b" * 390], **settings)
        assert (len(completion.prompt), completion.text, completion.sample.finish_reason) == (390, "a" * 10, "length")
    for prompt in ("b" * CONTEXT, tiny.chat("b" * 395), "b" * 100_000):
        with pytest.raises(DataError, match="does not fit the context of 400 tokens"):
            model.generate([prompt])
    with pytest.raises(DataError, match="context of 20 tokens"):
        regraft.load(endless, max_length=20).generate(["b" * 30])


def test_so_it_is_on_the_server(endless):
    with serving(endless) as (port, _, _):
        for extra in ({}, {"max_tokens": 1000}):
            status, answer = call(port, "/v1/completions", {"prompt": "b" * 390, **extra})
            assert (status, answer["usage"]["prompt_tokens"], answer["usage"]["total_tokens"]) == (200, 390, CONTEXT)
        status, answer = call(port, "/v1/chat/completions", {"messages": tiny.chat("b" * CONTEXT)})
        assert status == 400 and "does not fit" in answer["error"]["message"]
        [choice] = call(port, "/v1/chat/completions", {"messages": tiny.chat("Go")})[1]["choices"]
        assert len(choice["message"]["content"]) > 300 and choice["finish_reason"] == "length"


def test_predict_writes_to_the_end_tells_why_it_ended_and_names_a_row_that_cannot_fit(endless, cli):
    rows = [{"prompt": "Go:"}, {"prompt": "b" * CONTEXT}]
    assert "ask.jsonl, line 2: The prompt" in predicted(cli, endless, rows)
    first, second = predicted(cli, endless, rows, "data.bad_rows=skip")
    assert (first["completion"], first["finish_reason"]) == ("a" * (CONTEXT - 3), "length")
    assert second["completion"] is None
    assert predicted(cli, endless, rows[:1], "rollout.stop=aaa")[0]["finish_reason"] == "stop"


def test_eval_scores_whole_replies_and_counts_the_rows_that_it_skips(endless):
    rows, rewards = [{"prompt": "Go:"}, {"prompt": "b" * CONTEXT}], [lambda completions: list(map(len, completions))]
    with pytest.raises(DataError, match=r"Row 2: The prompt.*bad_rows=skip"):
        regraft.evaluate(endless, rows, rewards=rewards)
    metrics = regraft.evaluate(endless, rows, rewards=rewards, data={"bad_rows": "skip"})
    assert (metrics["reward"], metrics["ended"], metrics["count"], metrics["dropped"]) == (CONTEXT - 3, 0, 1, 1)


def test_the_terminal_says_that_the_context_is_full_and_forgets_nothing(endless, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("b" * 350 + "\nAnd?\n"))
    code, out, errors = cli("chat", endless)
    assert (code, out) == (2, "a" * 32 + "\n")
    assert "unfinished: the context is full" in errors and "does not fit" in errors


def test_the_limit_of_training_is_not_the_context_of_later_use(endless, cli):
    train(endless, ROWS, task="sft", model__max_length=16, adapter__rank=2)
    regraft.export("run", "exported")
    for name in ("run", "exported"):
        [(_, completion)] = regraft.load(name).completions(["b" * 390])
        assert (len(completion.prompt), len(completion.sample.ids)) == (390, 10)
        assert cli("doctor", name)[0] == 0


@pytest.mark.parametrize("limit", [None, CONTEXT])
def test_rl_reads_a_prompt_that_fits_whole_and_cuts_only_under_a_given_limit(endless, limit):
    def shown(prompt):
        settings = {"rewards": [len_of], "rollout.max_new_tokens": 300, "model.max_length": limit}
        return regraft.train(task="grpo", model=endless, data={"train": [{"prompt": prompt}]}, dry_run=True, **settings)

    assert "(390 tokens)" in shown("b" * 390)
    if limit:
        assert "(200 tokens, cut)" in shown("b" * 500)
    else:
        with pytest.raises(DataError, match=r"Row 1: The prompt.*model\.max_length=400"):
            shown("b" * 500)


def test_generate_cuts_no_prompt_while_the_model_is_trained_under_a_limit(endless):
    settings = {"task": "sft", "model": endless, "model.max_length": 16, "data.train": ROWS, "output": "run"}
    model = prepare(make_recipe(None, settings), World(torch.device("cpu"))).stepper.model
    with pytest.raises(DataError, match="context of 16 tokens"):
        model.generate(["b" * 30])


def len_of(completions):
    return [len(text) + number for number, text in enumerate(completions)]


def test_rl_has_no_budget_by_default_and_does_not_reinforce_a_reply_that_never_ended(endless, caplog):
    settings = {"task": "grpo", "rewards": [len_of], "rollout__samples": 2, "rollout__temperature": 30}
    settings["rollout__top_k"] = 2
    [free] = train(endless, [{"prompt": "b" * 100}], **settings)[1]
    assert (free["length"], free["ended"], free["grad_norm"]) == (300, 0, 0)
    assert "No sample of this step reached its end" in caplog.text
    [chosen] = train(endless, [{"prompt": "b" * 100}], "other", rollout__max_new_tokens=4, **settings)[1]
    assert chosen["grad_norm"] > 0
    [priced] = train(endless, [{"prompt": "b" * 390}], "priced", loss__overlong_buffer=4, **settings)[1]
    assert priced["length"] == 10 and priced["grad_norm"] > 0


def test_each_call_draws_afresh_unless_it_is_seeded(backbone, cli):
    folder = backbone("llama", **LM)
    model, settings = regraft.load(folder), {"temperature": 1.0, "max_new_tokens": 12}
    assert len({text for _ in range(3) for text in model.generate(["owl"] * 2, **settings)}) == 6
    assert model.generate(["owl"], **settings, seed=0) == model.generate(["owl"], **settings, seed=0)
    words = [f"rollout.{key}={value}" for key, value in settings.items()]
    assert len({predicted(cli, folder, [{"prompt": "owl"}], *words)[0]["completion"] for _ in range(2)}) == 2
    rewards = [lambda completion_ids: list(map(sum, completion_ids))]
    first, second = (regraft.evaluate(model, [{"prompt": "owl"}], rewards=rewards, rollout=settings) for _ in range(2))
    assert first == second


def test_the_server_samples_at_temperature_1_unless_told_otherwise(backbone):
    with serving(backbone("llama", **LM)) as (port, model, _):

        def texts(**extra):
            body = {"prompt": "owl", "n": 3, "max_tokens": 12, **extra}
            return [choice["text"] for choice in call(port, "/v1/completions", body)[1]["choices"]]

        assert len({*texts(), *texts()}) == 6
        assert texts(seed=5) == model.generate(["owl"] * 3, max_new_tokens=12, temperature=1, seed=5)
        assert len(set(texts(temperature=0))) == 1
