"""The assembled loss and its gradient on fixed rollouts: GRPO's against TRL's, and PPO's against plain formulas."""

from functools import partial
from statistics import fmean

import datasets
import pytest
import torch
import trl
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from regraft.commands.train import make_recipe, prepare
from regraft.core.tokens import Tokens
from regraft.engine.parallel.world import World
from regraft.generation.policy import Completion
from regraft.generation.sampling import Sample

from gradients import assert_same_gradients, gradients_of
from runs import nudge

MOST_TOKENS, TEMPERATURE, SAMPLES = 9, 0.8, 3
ROWS = [{"prompt": "the cat"}, {"prompt": "the dog"}]
PROMPTS = [(11, 12, 13, 14, 15)] * SAMPLES + [(21, 22)] * SAMPLES
COMPLETIONS = [tuple(range(40 * i, 40 * i + length)) for i, length in enumerate((7, 1, 4, 3, 6, 5), 1)]
SCORES = [2.0, 0.5, -1.0, 2.0, -2.0, -3.0]
ADVANTAGES = [1.5, 0.0, -1.5, 3.0, -1.0, -2.0]  # Each score less its group's mean.
# The mean log-ratio of each completion: clipped above, unused, clipped below, free, past the dual clip, and free.
# No loss comes out near zero with these, where a relative error would show only rounding.
DRIFTS = [0.5, 0.3, -0.6, -0.1, 0.6, 0.1]

PEER = {"output_dir": "peer", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
PEER |= {"num_generations": SAMPLES, "per_device_train_batch_size": len(PROMPTS)}
PEER |= {"max_completion_length": MOST_TOKENS, "temperature": TEMPERATURE, "use_bias_correction_kl": True}
PEER_NAMES = {"kl": "beta", "clip": "epsilon", "clip_high": "epsilon_high", "dual_clip": "delta"}
PEER_NAMES |= {"ratio": "importance_sampling_level", "entropy": "entropy_coef"}
LOSS_TYPES = {"token": "bnpo", "sequence": "grpo", "constant": "dr_grpo"}

padded = partial(pad_sequence, batch_first=True)


def fixed_scores(completion_ids):
    return [SCORES[COMPLETIONS.index(tuple(ids))] for ids in completion_ids]


def completion_logprobs(network):
    found = []
    for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True):
        logits = network(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        found.append((logits / TEMPERATURE).log_softmax(1)[range(len(completion)), completion])
    return found


class Case:
    """A run whose policy has moved from its reference, and whose sampler gives the fixed rollouts."""

    def __init__(self, backbone, task, loss, passes=2):
        self.folder = backbone("llama", auto=AutoModelForCausalLM, tokenizer_options={"pad_token": "<pad>"})
        values = {"task": task, "model": self.folder, "data.train": ROWS, "rewards": [fixed_scores], "loss": loss}
        values["rollout"] = {"samples": SAMPLES, "max_new_tokens": MOST_TOKENS, "temperature": TEMPERATURE}
        values["train"] = {"batch_size": len(ROWS), "passes": passes, "max_tokens": 16}  # Several micro-batches.
        self.stepper = prepare(make_recipe(None, values), World(torch.device("cpu"))).stepper
        self.network = self.stepper.model.backbone.network
        self.plain = AutoModelForCausalLM.from_pretrained(self.folder)
        with torch.no_grad():
            self.reference = completion_logprobs(self.plain)
            nudge(self.network)
            self.plain.load_state_dict(self.network.state_dict())
            self.old = [
                now - drift - 0.4 * (wobble := torch.arange(len(now)).cos()) + 0.4 * wobble.mean()
                for now, drift in zip(completion_logprobs(self.plain), DRIFTS, strict=True)
            ]
        self.stepper.model.complete = lambda *_: [
            Completion(Tokens(prompt), Sample(list(ids), old.tolist(), old.tolist(), ended=len(ids) < 6), "")
            for prompt, ids, old in zip(PROMPTS, COMPLETIONS, self.old, strict=True)
        ]

    def assert_first_update_has(self, loss):
        """`loss` is computed through `plain`. Returns the update's figures."""
        data, objective, _ = self.stepper.streams[""]
        self.stepper.set_mode(training=True)
        figures = self.stepper.optimizer.accumulate(objective.updates([data[0], data[1]], 1)[0])
        loss.backward()
        assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert_same_gradients(gradients_of(self.network), gradients_of(self.plain), 1e-5)
        return figures


def compare_with_trl(backbone, loss, passes=2):
    """Returns the shares of tokens that TRL clipped below and above, and that we clipped."""
    case = Case(backbone, "grpo", loss | {"advantage": "centered"}, passes)
    options = {PEER_NAMES[name]: value for name, value in loss.items() if name in PEER_NAMES}
    settings = trl.GRPOConfig(loss_type=LOSS_TYPES[loss["aggregate"]], **PEER, **options)
    peer = trl.GRPOTrainer(case.plain, fixed_scores, settings, datasets.Dataset.from_list(ROWS))
    inputs = {"advantages": torch.tensor(ADVANTAGES), "ref_per_token_logps": padded(case.reference)}
    if cap := loss.get("importance_cap"):  # The drifted log-probabilities are then the sampler's.
        inputs["sampling_per_token_logps"], peer.use_vllm = padded(case.old), True
        mode = loss["importance_level"] + ("_mask" if loss["importance_mask"] else "_truncate")
        peer.vllm_importance_sampling_mode, peer.vllm_importance_sampling_clip_max = mode, cap
    elif passes > 1:
        inputs["old_per_token_logps"] = padded(case.old)
    for name, rows, side in (("prompt", PROMPTS, "left"), ("completion", COMPLETIONS, "right")):
        inputs[f"{name}_ids"] = padded(list(map(torch.tensor, rows)), padding_side=side)
        inputs[f"{name}_mask"] = (inputs[f"{name}_ids"] > 0).long()
    if loss.get("mask_unfinished"):
        inputs["completion_mask"] *= inputs["completion_mask"].sum(1, keepdim=True) < 6
    # In training mode, TRL divides by a count of accumulation steps that only its loop sets.
    figures = case.assert_first_update_has(peer.compute_loss(case.plain.eval(), inputs))
    low, high = (peer._metrics["eval"][f"clip_ratio/{side}_mean"][0] for side in ("low", "high"))
    return low, high, figures["clip_fraction"]


@pytest.mark.parametrize("kl", [0.0, 0.3])
@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize("aggregate", LOSS_TYPES)
def test_grpo_equals_trls(backbone, aggregate, ratio, kl):
    loss = {"aggregate": aggregate, "ratio": ratio, "kl": kl, "clip": 0.15, "clip_high": 0.3}
    low, high, _ = compare_with_trl(backbone, loss)
    assert low and high


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_the_dual_clip_equals_trls_delta(backbone, ratio):
    compare_with_trl(backbone, {"aggregate": "token", "ratio": ratio, "dual_clip": 1.5})


def test_the_default_clips_and_the_entropy_bonus_equal_trls(backbone):
    low, high, ours = compare_with_trl(backbone, {"aggregate": "token", "entropy": 0.1})
    assert ours == pytest.approx(low + high)


def test_a_single_update_equals_trls_and_is_not_clipped(backbone):
    assert compare_with_trl(backbone, {"aggregate": "token", "kl": 0.3}, passes=1) == (0, 0, 0)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(
    ("level", "masks"), [("token", False), ("token", True), ("sequence", False), ("sequence", True)]
)
def test_capped_importance_weights_equal_trls(backbone, level, masks, passes):
    loss = {"aggregate": "token", "kl": 0.3, "importance_cap": 1.5, "importance_level": level, "importance_mask": masks}
    compare_with_trl(backbone, loss, passes)


@pytest.mark.parametrize("aggregate", LOSS_TYPES)
def test_masking_cut_samples_equals_trls(backbone, aggregate):
    compare_with_trl(backbone, {"aggregate": aggregate, "kl": 0.3, "mask_unfinished": True})


KL_ESTIMATORS = {  # Of log(pi / pi_ref).
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: (-log_ratio).exp() - 1 + log_ratio,
}


@pytest.mark.parametrize("estimator", ["k1", "k2"])
def test_grpo_adds_the_chosen_kl_estimator_to_each_tokens_loss(backbone, estimator):
    """TRL has only k3."""
    case = Case(backbone, "grpo", {"advantage": "centered", "kl": 0.3, "kl_estimator": estimator}, passes=1)
    logprobs = torch.cat(completion_logprobs(case.plain))
    advantages = torch.tensor(ADVANTAGES).repeat_interleave(torch.tensor(list(map(len, COMPLETIONS))))
    kl = KL_ESTIMATORS[estimator](logprobs - torch.cat(case.reference))
    case.assert_first_update_has(((logprobs - logprobs.detach()).exp() * (0.3 * kl - advantages)).mean())


@pytest.mark.parametrize("estimator", [None, "k2", "k3"])
def test_ppo_pays_for_kl_out_of_each_tokens_reward(backbone, estimator):
    """TRL has no PPO. A new critic's values are zero, so with lambda at 1 an advantage is the reward still to come."""
    case = Case(backbone, "ppo", {"kl": 0.3, "lambda": 1.0, "kl_estimator": estimator})
    returns = torch.stack(
        [
            score - 0.3 * KL_ESTIMATORS[estimator or "k1"](old - reference)[start:].sum()
            for score, old, reference in zip(SCORES, case.old, case.reference, strict=True)
            for start in range(len(old))
        ]
    )
    advantages = (returns - returns.mean()) / returns.std()
    ratios = (torch.cat(completion_logprobs(case.plain)) - torch.cat(case.old)).exp()
    gains = advantages * torch.where(advantages > 0, ratios.clamp(max=1.2), ratios.clamp(min=0.8))
    case.assert_first_update_has((returns**2 / 2 - gains).mean())


@pytest.mark.parametrize(("loss", "clipped_value"), [({}, 0.2), ({"value_clip": 0.3}, 0.3), ({"value_clip": 1.0}, 0.4)])
def test_a_value_that_moved_past_value_clip_earns_no_lower_loss_and_no_gradient(backbone, loss, clipped_value):
    """Every value moves from 0 to 0.4 after sampling. With no KL and lambda at 1, a token's return is its score."""
    stepper = Case(backbone, "ppo", loss | {"kl": 0, "lambda": 1.0}).stepper
    data, objective, _ = stepper.streams[""]
    update, bias = objective.updates([data[0], data[1]], 1)[0], objective.critic.head.bias
    stepper.optimizer.accumulate(update)  # The first pass of the critic gives the old values.
    torch.nn.init.constant_(bias, 0.4)
    figures = stepper.optimizer.accumulate(update)
    returns = [score for score, completion in zip(SCORES, COMPLETIONS, strict=True) for _ in completion]
    is_clipped = [abs(clipped_value - target) > abs(0.4 - target) for target in returns]
    errors = [(clipped_value if clipped else 0.4) - target for clipped, target in zip(is_clipped, returns, strict=True)]
    assert figures["value_loss"] == pytest.approx(fmean(error**2 / 2 for error in errors), rel=1e-5)
    gradients = [0 if clipped else error for clipped, error in zip(is_clipped, errors, strict=True)]
    assert bias.grad.item() == pytest.approx(fmean(gradients), rel=1e-5)
