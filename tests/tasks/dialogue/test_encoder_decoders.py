"""Every task and command of a policy, on a tiny T5 and a tiny BART."""

import json
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import regraft
from regraft.core.errors import SettingsError

import tiny
from gradients import assert_same_gradients
from recipes import assignments, recipe
from runs import assert_same_curve, assert_same_weights, close, curve, first_update, train
from servers import client, serving

KINDS = list(tiny.ENCODER_DECODERS)
PROMPTS = ["the cat", "where is the owl in the barn " * 3, "a"]
ROWS = [{"prompt": f"where is the {animal}", "completion": f"the {animal} is in"} for animal in tiny.ANIMALS]
BART, T5, GEMMA = tiny.ENCODER_DECODERS["bart"], tiny.ENCODER_DECODERS["t5"], tiny.SIZES | tiny.GROUPED
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
FAMILY = {
    **dict.fromkeys(("t5", "mt5", "umt5", "longt5"), T5),
    **dict.fromkeys(("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "m2m_100", "marian"), BART),
    **dict.fromkeys(("mbart", "mvp", "pegasus", "pegasus_x", "plbart"), BART),
    "led": BART | {"attention_window": 4},
    "nllb-moe": BART | {"num_experts": 2, "encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "switch_transformers": T5 | {"num_experts": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5gemma": {"encoder": GEMMA, "decoder": GEMMA},
    "t5gemma2": {"encoder": {"text_config": GEMMA, "vision_config": TOWER, "mm_tokens_per_image": 4}, "decoder": GEMMA},
}


def plain_losses(network, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = (map(torch.tensor, tokenizer(list(row.values())).input_ids) for row in ROWS[:3])
    return [network(input_ids=source[None], labels=labels[None]).loss.item() for source, labels in pairs]


def losses(model):
    return -model.check_outputs([list(row.values()) for row in ROWS[:3]])


def plain_texts(folder, prompts, count):
    network, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    outputs = (network.generate(torch.tensor([tokenizer(p).input_ids]), max_new_tokens=count) for p in prompts)
    return [tokenizer.decode(output[0], skip_special_tokens=True) for output in outputs]


@pytest.fixture(scope="module")
def taught(backbone, tmp_path_factory):
    """A BART that answers ROWS, with a forced BOS. A random one would repeat one token."""
    folder = tmp_path_factory.mktemp("taught")
    network = tiny.network("bart", AutoModelForSeq2SeqLM, init_std=0.05)
    network.generation_config.forced_bos_token_id = 2
    network.save_pretrained(folder / "base")
    tiny.tokenizer("bert").save_pretrained(folder / "base")
    train(str(folder / "base"), ROWS, folder / "run", "sft", train__max_steps=80, train__learning_rate=1e-2)
    return str(folder / "run/model")


@pytest.mark.parametrize("kind", FAMILY)
@pytest.mark.thinned(10)
def test_each_type_has_the_loss_and_the_greedy_tokens_of_transformers(backbone, kind):
    folder = backbone(kind, auto=AutoModelForSeq2SeqLM, style="bert", **FAMILY[kind])
    model, network = regraft.load(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    assert model.engine.verdict.path == "unpadded"
    close(losses(model), plain_losses(network, folder))
    for _, completion in model.completions(PROMPTS, max_new_tokens=6):
        source = torch.tensor([completion.prompt.source.ids])
        assert completion.sample.ids == network.generate(source, max_new_tokens=6)[0, 1:].tolist()


@pytest.mark.parametrize(
    ("task", "kind", "rank"),
    [("dpo", "t5", 2), ("kto", "bart", None), ("distill", "bart", 2), ("ppo", "t5", 2), ("grpo", "bart", None)],
)
def test_a_tasks_gradient_is_that_of_the_plain_path(backbone, task, kind, rank):
    settings = recipe(task, backbone, kind) | {"adapter.rank": rank} | ({"train.passes": 1} if task == "ppo" else {})
    (loss, gradients), (plain_loss, plain_gradients) = (
        first_update(**settings),
        first_update(**settings, engine="padded"),
    )
    assert loss == pytest.approx(plain_loss, rel=1e-4, abs=1e-5)
    assert any(gradient.any() for name, gradient in gradients.items() if "encoder." in name)
    assert_same_gradients(gradients, plain_gradients, 1e-3)


@pytest.mark.parametrize(("task", "kind", "rank"), [("sft", "t5", None), ("ppo", "bart", 2), ("dpo", "bart", None)])
@pytest.mark.thinned(2)
def test_a_stopped_run_resumes_to_the_unbroken_runs_weights(backbone, task, kind, rank):
    settings = recipe(task, backbone, kind, dropout=0.1) | {"adapter.rank": rank, "train.schedule": "constant"}
    unbroken = regraft.train(output="unbroken", **settings | {"train.warmup": 0})
    regraft.train(output="run", **settings | {"train.warmup": 0, "train.max_steps": 2})
    resumed = regraft.train(output="run", **settings | {"train.warmup": 0})
    assert curve(tiny.read_metrics(Path("run"))[0]) == curve(tiny.read_metrics(Path("unbroken"))[0])
    assert_same_weights(resumed, unbroken)


def test_two_processes_follow_the_curve_of_one(backbone):
    settings = recipe("grpo", backbone, "t5") | {"train.max_steps": 2}
    for output, workers in (("alone", 1), ("two", 2)):
        regraft.train(output=output, **settings, parallel={"workers": workers})
    assert_same_curve(tiny.read_metrics(Path("two"))[0], tiny.read_metrics(Path("alone"))[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thinned(2)
def test_an_adapter_opens_in_peft_and_its_export_in_transformers(backbone, kind):
    base = tiny.encoder_decoder(backbone, kind)
    model, _ = train(base, ROWS, task="sft", adapter__rank=2, train__max_steps=3, train__learning_rate=3e-2)
    assert abs(losses(model) - losses(regraft.load(base))).min() > 0.01
    adapted = [name for name, _ in model.named_parameters() if "lora_A" in name]
    assert len(adapted) == sum(isinstance(m, torch.nn.Linear) for m in regraft.load(base).modules()) - 1  # No head.
    in_peft = peft.AutoPeftModelForSeq2SeqLM.from_pretrained("run/model")
    assert in_peft.peft_config["default"].task_type == "SEQ_2_SEQ_LM"
    close(plain_losses(in_peft, "run/model"), losses(model))
    regraft.export("run", "merged")
    close(plain_losses(AutoModelForSeq2SeqLM.from_pretrained("merged"), "merged"), losses(model))
    assert "text2text-generation" in Path("merged/README.md").read_text()


@pytest.mark.parametrize(("kind", "layer"), [("t5", "q"), ("bart", "q_proj")])
@pytest.mark.thinned(2)
def test_another_librarys_adapter_with_the_output_layer_opens_and_merges(backbone, kind, layer):
    base = tiny.encoder_decoder(backbone, kind)
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=[layer, "lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(base), config).eval()
    adapted.save_pretrained("foreign", save_embedding_layers=False)
    close(losses(regraft.load("foreign")), plain_losses(adapted, base))
    regraft.export("foreign", "merged")
    close(plain_losses(AutoModelForSeq2SeqLM.from_pretrained("merged"), "merged"), plain_losses(adapted, base))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thinned(2)
def test_a_base_in_nf4_is_its_rounded_weights(backbone, kind):
    """T5 casts a layer's input to the dtype of its weight, which in four bits was uint8."""
    folder = tiny.encoder_decoder(backbone, kind, hidden_size=64, d_ff=64, encoder_ffn_dim=64, decoder_ffn_dim=64)
    model, steps = train(folder, ROWS, task="sft", adapter__rank=2, model__quantize="nf4", train__max_steps=3)
    assert steps[-1]["loss"] < steps[0]["loss"]
    regraft.export("run", "merged")
    assert plain_losses(AutoModelForSeq2SeqLM.from_pretrained("merged"), "merged") == pytest.approx(losses(model), 1e-3)


def test_t5_is_a_policy_by_default_and_still_lends_its_encoder(backbone, cli):
    folder = tiny.encoder_decoder(backbone, "t5")
    code, output, _ = cli("doctor", folder, "--json")
    assert (code, json.loads(output)["task"], json.loads(output)["path"]) == (0, "policy", "unpadded")
    assert regraft.load(folder, task="embed").embed(["the cat"]).shape == (1, 32)
    assert len(regraft.mine(folder, [{k: row[k] for k in ("query", "positive")} for row in tiny.triplets(12)])) == 12


def test_a_dry_run_shows_the_source_and_the_target(backbone, cli):
    code, output, _ = cli("train", "--dry-run", "output=run", *assignments(recipe("sft", backbone, "bart")))
    assert code == 0
    assert "That fits." in output
    assert "<s>where is the cat barn</s>\n" in output.partition("what the encoder reads")[2]
    assert "</s>⟦<s> the cat is in the barn</s>⟧" in output


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("distill", {"loss.teacher": "llama"}, "loss.teacher must be an encoder-decoder"),
        ("distill", {"model": "llama"}, "loss.teacher must be a causal model"),
        ("dpo", {"loss.reference": "llama"}, "loss.reference must be an encoder-decoder"),
        ("ppo", {"critic.name": "llama"}, "cannot read an encoder-decoder's source"),
        ("grpo", {"rollout.server": "http://127.0.0.1:9"}, "rollout.server is for causal models"),
        ("sft", {"train.router_loss": 0.1}, "no router loss"),
        ("sft", {"adapter.rank": 2, "adapter.modules_to_save": "shared"}, "cannot train an encoder-decoder's shared"),
        ("sft", {"adapter.rank": 2, "adapter.modules_to_save": "decoder"}, "cannot train an encoder-decoder's decoder"),
        pytest.param(
            "sft",
            {"parallel": {"workers": 2, "strategy": "fsdp"}},
            "only with parallel.strategy=ddp",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_what_cannot_work_is_refused(backbone, task, settings, message):
    llama = backbone("llama", auto=AutoModelForCausalLM)
    settings = {key: llama if value == "llama" else value for key, value in settings.items()}
    with pytest.raises(SettingsError, match=message):
        regraft.train(output="run", **recipe(task, backbone, "t5") | settings)


def test_it_learns_its_rows_and_predicts_what_generate_does(taught, cli):
    prompts = [*(row["prompt"] for row in ROWS), *PROMPTS]
    _, output, _ = cli("predict", taught, tiny.write_jsonl(Path("new.jsonl"), [{"prompt": p} for p in prompts]))
    predicted = list(map(json.loads, output.splitlines()))
    assert [row["completion"] for row in predicted] == plain_texts(taught, prompts, 158)
    assert [row["completion"] for row in predicted[:8]] == [row["completion"] for row in ROWS]


def test_sampling_without_a_limit_ends_at_the_decoders_whatever_the_source(backbone):
    model = regraft.load(tiny.encoder_decoder(backbone, "t5"), max_length=20)
    completions = [completion for _, completion in model.completions(["a", "the" + " cat" * 18])]
    assert [len(completion.sample.ids) for completion in completions] == [19, 19]


def test_sampling_and_training_give_the_same_logprobs_turn_by_turn(backbone):
    class Echo:
        def reset(self):
            self.said = ""

        def step(self, message):
            self.said += message["content"]
            return "the cat"

        def get_reward(self):
            return len(self.said)

    settings = {"environment": Echo, "rollout__max_turns": 3, "rollout__max_new_tokens": 60, "rollout__samples": 2}
    settings |= {"rollout__stop": list("aeiost "), "train__max_steps": 1}
    _, [step] = train(
        tiny.encoder_decoder(backbone, "bart"), [{"prompt": "a"}, {"prompt": "b c"}], task="grpo", **settings
    )
    assert step["turns"] == 3
    assert step["sampler_gap"] < 1e-4


def test_the_server_counts_the_source_and_takes_it_as_ids(taught):
    with serving(taught, "rollout.temperature=0") as (port, model, _):
        api, (prompt, expected) = client(port), ROWS[2].values()
        ids = model.backbone.tokenizer(prompt).input_ids
        for given in (prompt, ids):
            answer = api.completions.create(model="any", prompt=given, n=2, extra_body={"return_token_ids": True})
            assert [(choice.text, choice.prompt_token_ids) for choice in answer.choices] == [(expected, ids)] * 2
            assert answer.usage.prompt_tokens == len(ids)
        chunks = api.chat.completions.create(model="any", messages=tiny.chat(prompt), stream=True, max_tokens=9)
        streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
        assert [streamed] == plain_texts(taught, [f"User: {prompt}\n\nAssistant:"], 10)


def test_it_answers_in_the_terminal_and_writes_queries(taught, backbone, cli, monkeypatch):
    lines = iter(["where is the cat"])
    monkeypatch.setattr("regraft.cli.chat._ask", lambda prompt: next(lines, None))
    [expected] = plain_texts(taught, ["User: where is the cat\n\nAssistant:"], 158)
    assert cli("chat", taught)[:2] == (0, expected + "\n")
    corpus = tiny.write_jsonl(Path("corpus.jsonl"), [{"text": row["positive"] * 40} for row in tiny.triplets(12)])
    rows = regraft.mine(
        "bm25", corpus, queries=taught, queries_prompt="{text}"
    )  # The documents are cut to its context.
    assert rows
    assert all(row["query"].startswith("the ") for row in rows)
