"""A GRPO step and a PPO step. Samples are random, so the losses are compared apart, on ones that we drew."""

import json
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import (
    GPT2,
    WARMUP,
    Result,
    Side,
    Work,
    layer_weights,
    run_regraft,
    run_trainer,
    shuffled_rows,
    trainer_arguments,
)
from works.preferences import RANK, Policy, save_scorer

KL, SAMPLES = 0.05, 8
GRPO_PROMPTS, GRPO_TOKENS, PPO_PROMPTS, PPO_TOKENS = 2, 64, 16, 24
FIXED_PROMPTS, FIXED_TOKENS, RATE = 2, 8, 1e-6
FIXED = {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}


def prompts(path: Path, column: str, count: int) -> list[dict[str, str]]:
    return [{"prompt": row[column]} for row in shuffled_rows(path / "train.jsonl", count)]


def distinct_words(completions: list[str], **others: Any) -> list[float]:
    return [float(len(set(text.split()))) for text in completions]


def our_result(model: Any, lines: list[dict[str, Any]], rows: int, by_layer: float, by_logit: int) -> Result:
    """The last two are operations for a weight: the mean over the step's passes, and the sum for a sampled token."""
    timed, head = lines[WARMUP:], model.backbone.network.lm_head.weight.numel()
    flops = sum(by_layer * layer_weights(model) * s["tokens"] + by_logit * head * rows * s["length"] for s in timed)
    return Result([line["seconds"] for line in timed], [fmean(line["length"] for line in lines)], flops)


def our_grpo(policy: Policy, tokens: int, data: Path, scratch: Path, steps: int) -> Result:
    recipe = {"model": policy.our_model(scratch), "adapter.rank": RANK, "rewards": [distinct_words], "loss.kl": KL}
    recipe |= {"train.batch_size": GRPO_PROMPTS, "rollout.max_new_tokens": tokens}
    rows = prompts(data / "gsm8k", "question", GRPO_PROMPTS * (WARMUP + steps))
    model, lines = run_regraft(scratch, WARMUP + steps, task="grpo", data={"train": rows}, **recipe)
    return our_result(model, lines, GRPO_PROMPTS * SAMPLES, (2 + 2 + 4) / 3, 2 + 2 + 4)


def grpo_trainer(
    policy: Policy,
    scratch: Path,
    rows: list[dict[str, str]],
    reward: Any,
    tokens: int,
    adapter: Any,
    arguments: dict[str, Any],
) -> Any:
    import datasets
    import trl

    settings = trl.GRPOConfig(
        num_generations=SAMPLES,
        max_completion_length=tokens,
        beta=KL,
        shuffle_dataset=False,
        **policy.peer_options(),
        **arguments,
    )
    table = datasets.Dataset.from_list(rows)
    return trl.GRPOTrainer(policy.location(scratch), reward, settings, table, peft_config=adapter)


def peer_grpo(policy: Policy, tokens: int, parts: int, data: Path, scratch: Path, steps: int) -> Result:
    rows = prompts(data / "gsm8k", "question", GRPO_PROMPTS * (WARMUP + steps))
    arguments = trainer_arguments(scratch, steps, GRPO_PROMPTS * SAMPLES, parts)
    trainer = grpo_trainer(policy, scratch, rows, distinct_words, tokens, policy.peer_adapter(), arguments)
    return Result(run_trainer(trainer)[0], [])


def our_ppo(data: Path, scratch: Path, steps: int) -> Result:
    scorer, rows = str(scratch / "scorer"), prompts(data / "dolly", "instruction", PPO_PROMPTS * (WARMUP + steps))
    recipe = {"model": GPT2, "rewards": [{"model": scorer}], "critic.name": scorer, "loss.kl": KL}
    recipe |= {"train.batch_size": PPO_PROMPTS, "rollout.max_new_tokens": PPO_TOKENS}
    model, lines = run_regraft(scratch, WARMUP + steps, task="ppo", data={"train": rows}, **recipe)
    return our_result(model, lines, PPO_PROMPTS, (4 * 2 + 4 * 6) / 8, 2 + 2 + 2 * 6)


def ppo_trainer(rows: list[dict[str, str]], size: int, tokens: int, scratch: Path, arguments: dict[str, Any]) -> Any:
    import datasets
    import transformers
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    table = datasets.Dataset.from_list([{"input_ids": tokenizer(row["prompt"]).input_ids} for row in rows])
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(GPT2) for _ in range(2))
    reward, critic = (
        transformers.AutoModelForSequenceClassification.from_pretrained(scratch / "scorer") for _ in range(2)
    )
    settings = PPOConfig(
        total_episodes=len(table),
        response_length=tokens,
        num_ppo_epochs=2,
        kl_coef=KL,
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
        **arguments,
    )
    trainer = PPOTrainer(settings, tokenizer, policy, reference, reward, table, critic, eval_dataset=table)
    # Its loader shuffles, and both sides must see the same prompts in each step.
    trainer.dataloader = [
        trainer.data_collator(list(table.select(range(i, i + size)))) for i in range(0, len(table), size)
    ]
    return trainer


def peer_ppo(parts: int, data: Path, scratch: Path, steps: int) -> Result:
    rows = prompts(data / "dolly", "instruction", PPO_PROMPTS * (WARMUP + steps))
    arguments = trainer_arguments(scratch, steps, PPO_PROMPTS, parts)  # Its rollout stays whole, which is faster.
    return Result(run_trainer(ppo_trainer(rows, PPO_PROMPTS, PPO_TOKENS, scratch, arguments))[0], [])


def unfinished(data: Path) -> list[dict[str, str]]:
    """Prompts that break off, so that no sample ends early: TRL's PPO gives the end token no loss."""
    return [
        {"prompt": " ".join(row["prompt"].split()[:6])} for row in prompts(data / "gsm8k", "question", FIXED_PROMPTS)
    ]


def two_updates(task: str, data: Path, scratch: Path, rewards: list[Any], **recipe: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and the means over two updates from one short rollout, which is left for the peer."""

    def recorded(completion_ids: list[list[int]], **others: Any) -> list[float]:
        (scratch / "rollout.json").write_text(json.dumps(completion_ids))
        return arbitrary(completion_ids) if task == "grpo" else [0.0] * len(completion_ids)

    recipe = {"data.train": unfinished(data)} | recipe
    recipe |= {"loss.kl": KL, "rewards": [*rewards, recorded]}
    recipe |= {
        "train": {"batch_size": FIXED_PROMPTS, "passes": 2, "learning_rate": RATE, "warmup": 0, "max_grad_norm": 0}
    }
    recipe |= {"task": task, "rollout.max_new_tokens": FIXED_TOKENS}
    model, [line] = run_regraft(scratch, 1, **recipe)
    return model, line


def our_grpo_losses(policy: Policy, with_lora: bool, data: Path, scratch: Path, steps: int) -> Result:
    return our_fixed_grpo(data, scratch, model=policy.our_model(scratch), adapter={"rank": RANK} if with_lora else {})


def our_fixed_grpo(data: Path, scratch: Path, **recipe: Any) -> Result:
    """LoRA's A starts at random, so it is left for the peer too. The updates move it by less than RATE."""
    from safetensors.torch import save_file

    model, line = two_updates("grpo", data, scratch, [], **recipe)
    save_file(lora_inputs(model.backbone.network), scratch / "lora_A.safetensors")
    return Result([], [line["loss"], line["grad_norm"]])


def lora_inputs(network: Any) -> dict[str, Any]:
    return {name: weight.data for name, weight in network.named_parameters() if ".lora_A." in name}


def our_ppo_losses(data: Path, scratch: Path, steps: int) -> Result:
    scorer = str(scratch / "scorer")
    critic = {"name": scorer, "learning_rate": RATE}
    _, line = two_updates("ppo", data, scratch, [{"model": scorer}], model=GPT2, critic=critic)
    return Result([], [line["loss"] - line["value_loss"], line["value_loss"]])


def arbitrary(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


def with_our_rollout(prompt_ids: Any, scratch: Path) -> Any:
    import torch

    return torch.cat([prompt_ids, torch.tensor(json.loads((scratch / "rollout.json").read_text()))], 1)


def peer_grpo_losses(policy: Policy, with_lora: bool, data: Path, scratch: Path, steps: int) -> Result:
    table, adapter = unfinished(data), policy.peer_adapter() if with_lora else None
    arguments = trainer_arguments(scratch, 1, FIXED_PROMPTS * SAMPLES) | FIXED | {"num_iterations": 2}
    return peer_fixed_grpo(grpo_trainer(policy, scratch, table, arbitrary, FIXED_TOKENS, adapter, arguments), scratch)


def peer_fixed_grpo(trainer: Any, scratch: Path) -> Result:
    from safetensors.torch import load_file

    if ours := load_file(scratch / "lora_A.safetensors"):
        theirs = lora_inputs(trainer.model.get_base_model())
        for name in ours | theirs:  # A KeyError, unless both adapt the same layers.
            theirs[name].copy_(ours[name])
    trainer.model.generate = lambda input_ids, **options: with_our_rollout(input_ids, scratch)
    trainer.train()
    return Result([], [fmean(entry[key] for entry in trainer.state.log_history[:2]) for key in ("loss", "grad_norm")])


def peer_ppo_losses(data: Path, scratch: Path, steps: int) -> Result:
    from trl.experimental.ppo import ppo_trainer as module

    def generated(policy: Any, queries: Any, batch_size: int, pad_id: int, config: Any) -> tuple[Any, Any]:
        sequences = with_our_rollout(queries, scratch)
        return sequences, module.forward(policy, sequences, pad_id).logits[:, queries.shape[1] - 1 : -1]

    module.batch_generation = generated
    table, arguments = unfinished(data), trainer_arguments(scratch, 0, FIXED_PROMPTS)
    trainer = ppo_trainer(table, FIXED_PROMPTS, FIXED_TOKENS, scratch, arguments | FIXED | {"vf_coef": 1.0})
    trainer.train()
    return Result([], [trainer.state.log_history[0][f"loss/{key}_avg"] for key in ("policy", "value")])


def relative(ours: float, theirs: float) -> float:
    return abs(ours / theirs - 1)


def peers(name: str, side: Any) -> dict[str, Any]:
    return {f"{name}, 4 rows at a time with accumulation": partial(side, 4), name: partial(side, 1)}


def grpo_work(title: str, policy: Policy, tokens: int = GRPO_TOKENS, prepare: Side | None = None) -> Work:
    """A prepared model is checked with LoRA, since it may be too large to train whole."""
    with_lora = prepare is not None
    return Work(
        title,
        "trl",
        partial(our_grpo, policy, tokens),
        peers("TRL", partial(peer_grpo, policy, tokens)),
        "loss and gradient's norm on one rollout",
        1e-2,
        prepare,
        relative,
        (partial(our_grpo_losses, policy, with_lora), partial(peer_grpo_losses, policy, with_lora)),
    )


WORKS = {
    "grpo": grpo_work("a GRPO step", Policy()),
    "ppo": Work(
        "a PPO step",
        "trl-ppo",
        our_ppo,
        peers("TRL 1.9.2", peer_ppo),
        "policy's and critic's losses on one rollout",
        1e-2,
        partial(save_scorer, GPT2),
        relative,
        (our_ppo_losses, peer_ppo_losses),
    ),
}
