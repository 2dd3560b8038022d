"""SimPO, ORPO, KTO and DPO's further terms, against TRL's trainers: the loss and the gradient's norm of each step."""

from math import exp, log
from pathlib import Path

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import regraft
from regraft.core.errors import DataError, SettingsError
from regraft.tasks.preference.losses import DpoLoss

import tiny
from runs import assert_same_curve, close, train

PADDED = {"auto": AutoModelForCausalLM, "tokenizer_options": {"pad_token": "<pad>", "bos_token": "<s>"}, "style": "bos"}
PAIRS = tiny.preferences(8)
LABELLED = [
    {"prompt": row["prompt"], "completion": row["chosen" if i % 3 else "rejected"], "label": bool(i % 3)}
    for i, row in enumerate(PAIRS)
]
PEER = {"output_dir": "peer", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
PEER |= {"per_device_train_batch_size": 8, "max_steps": 3, "logging_steps": 1, "learning_rate": 1e-3}
PEER |= {"lr_scheduler_type": "constant", "save_strategy": "no", "disable_tqdm": True}
FLAT = {"train__schedule": "constant", "train__warmup": 0, "train__max_steps": 3, "train__max_tokens": 24}


def peer_steps(trainer, config, folder, rows, reference=None, **options):
    models = [AutoModelForCausalLM.from_pretrained(path) for path in (folder, reference) if path]
    given = {
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": AutoTokenizer.from_pretrained(folder),
    }
    peer = trainer(*models, args=config(**PEER, **options), **given)
    peer.train()
    return [{key: float(value) for key, value in line.items()} for line in peer.state.log_history if "loss" in line]


def assert_same_rewards(found, expected):
    for side in ("chosen", "rejected"):
        assert [step[f"{side}_reward"] for step in found] == pytest.approx(
            [step[f"rewards/{side}"] for step in expected], abs=1e-4
        )


def test_the_sigmoid_hinge_and_ipo_losses_equal_their_formulas():
    log_ratios = torch.tensor([[3.0, 1.0], [5.0, -15.0]])  # Their differences are 2 and 20, and beta is 0.1.
    close(DpoLoss(name="sigmoid").losses(log_ratios), [log(1 + exp(-0.2)), log(1 + exp(-2))])
    close(DpoLoss(name="hinge").losses(log_ratios), [0.8, 0])
    close(DpoLoss(name="ipo").losses(log_ratios), [3**2, 15**2])


def test_dpo_with_an_sft_term_and_another_reference_follows_trl(backbone):
    folder, other = backbone("llama", **PADDED), backbone("llama", **PADDED, seed=1)
    expected = peer_steps(
        trl.DPOTrainer, trl.DPOConfig, folder, PAIRS, other, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.3]
    )
    _, found = train(
        folder,
        PAIRS,
        task="dpo",
        loss={"sft_weight": 0.3, "reference": other},
        data__eval=PAIRS,
        train__keep="last",
        **FLAT,
    )
    assert_same_curve(found, expected)
    assert_same_rewards(found, expected)
    after = tiny.read_metrics(Path("run"))[1][-1]["eval"]
    assert regraft.evaluate("run", PAIRS)["margin"] == pytest.approx(after["margin"], abs=1e-5)


def test_simpo_with_a_margin_and_label_smoothing_follows_trl(backbone):
    folder = backbone("llama", **PADDED)
    expected = peer_steps(
        CPOTrainer,
        CPOConfig,
        folder,
        PAIRS,
        loss_type="simpo",
        cpo_alpha=0,
        beta=2,
        simpo_gamma=0.8,
        label_smoothing=0.1,
    )
    _, found = train(folder, PAIRS, task="dpo", loss={"name": "simpo", "gamma": 0.8, "label_smoothing": 0.1}, **FLAT)
    assert_same_curve(found, expected)
    assert_same_rewards(found, expected)


def test_orpos_odds_ratio_follows_trl_and_its_sft_term_is_sfts_loss(backbone):
    class WithoutSft(ORPOTrainer):  # TRL's is over the prompt too.
        def concatenated_forward(self, model, batch):
            *others, sft = super().concatenated_forward(model, batch)
            return *others, 0 * sft

    folder = backbone("llama", **PADDED)
    expected = peer_steps(WithoutSft, ORPOConfig, folder, PAIRS)
    _, found = train(folder, PAIRS, task="dpo", loss={"name": "orpo", "sft_weight": 0}, **FLAT)
    assert_same_curve(found, expected)
    assert_same_rewards(found, expected)
    _, whole = train(folder, PAIRS, "whole", task="dpo", loss__name="orpo", **FLAT)
    assert whole[0]["loss"] == pytest.approx(found[0]["loss"] + regraft.evaluate(folder, PAIRS)["loss"], abs=1e-5)


def test_kto_follows_trl(backbone):
    folder, other = backbone("llama", **PADDED), backbone("llama", **PADDED, initializer_range=0.3)
    weights = {"desirable_weight": 0.8, "undesirable_weight": 1.5}
    expected = peer_steps(trl.KTOTrainer, trl.KTOConfig, folder, LABELLED, other, **weights)
    rows = datasets.Dataset.from_list(LABELLED).shuffle(seed=42)  # As TRL does before it pairs neighbours.
    _, found = train(folder, rows, task="kto", loss=weights | {"reference": other}, train__shuffle=False, **FLAT)
    assert_same_curve(found, expected)
    assert_same_rewards(found, expected)
    assert [step["kl"] for step in found] == pytest.approx([step["kl"] for step in expected], abs=1e-4)
    assert any(step["kl"] for step in found)


def test_kto_takes_pairs_and_chats_and_a_users_loss(backbone):
    folder = backbone("llama", **PADDED)
    singles = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in PAIRS
        for side in ("chosen", "rejected")
    ]
    _, expected = train(folder, singles, task="kto", **FLAT)
    assert_same_curve(train(folder, PAIRS, "pairs", task="kto", **FLAT)[1], expected)

    def user_loss(logprobs, reference, labels, kl, beta):
        return torch.sigmoid(beta * torch.where(labels, -1, 1) * (logprobs - reference - kl))

    assert_same_curve(train(folder, singles, "user_loss", task="kto", loss__function=user_loss, **FLAT)[1], expected)
    rows = [{"messages": tiny.chat("cat", "barn", "owl", "wood"), "kto_tag": False}] * 2
    text = regraft.train(task="kto", model=folder, data={"train": rows}, dry_run=True)
    assert "undesirable" in text and text.count("⟦") == 2 and "⟦ wood</s>⟧" in text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"loss": {"name": "ipo", "label_smoothing": 0.1}}, "label_smoothing has no effect"),
        ({"loss": {"gamma": 1}}, "gamma has no effect"),
        ({"loss": {"name": "orpo", "reference": "x"}}, "reference has no effect"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(backbone, settings, cause):
    with pytest.raises(SettingsError, match=cause):
        train(backbone("llama", **PADDED), PAIRS, **{"task": "dpo"} | settings)


def test_a_reference_with_other_tokens_and_a_label_that_is_no_flag_are_refused(backbone):
    other = backbone("llama", auto=AutoModelForCausalLM, tokenizer_options={"words": ["other words"]})
    with pytest.raises(SettingsError, match="another tokenizer"):
        train(backbone("llama", **PADDED), PAIRS, task="dpo", loss__reference=other)
    with pytest.raises(DataError, match="true or false"):
        train(backbone("llama", **PADDED), [LABELLED[0] | {"label": 4}], task="kto")
