"""A GRPO step and a PPO step. Samples are random, so the losses are compared apart, on ones that we drew."""

import json
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import (
    GPT2,
    SMOL,
    WARMUP,
    Result,
    Work,
    layer_weights,
    run_regraft,
    run_trainer,
    shuffled_rows,
    trainer_arguments,
)
from works.preferences import RANK, lora, save_scorer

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


def our_grpo(data: Path, scratch: Path, steps: int) -> Result:
    recipe = {"model": SMOL, "adapter.rank": RANK, "rewards": [distinct_words], "loss.kl": KL}
    recipe |= {"train.batch_size": GRPO_PROMPTS, "rollout.max_new_tokens": GRPO_TOKENS}
    rows = prompts(data / "gsm8k", "question", GRPO_PROMPTS * (WARMUP + steps))
    model, lines = run_regraft(scratch, WARMUP + steps, task="grpo", data={"train": rows}, **recipe)
    return our_result(model, lines, GRPO_PROMPTS * SAMPLES, (2 + 2 + 4) / 3, 2 + 2 + 4)


def grpo_trainer(rows: list[dict[str, str]], reward: Any, tokens: int, adapter: Any, arguments: dict[str, Any]) -> Any:
    import datasets
    import trl

    settings = trl.GRPOConfig(
        num_generations=SAMPLES,
        max_completion_length=tokens,
        beta=KL,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        **arguments,
    )
    return trl.GRPOTrainer(SMOL, reward, settings, datasets.Dataset.from_list(rows), peft_config=adapter)


def peer_grpo(parts: int, data: Path, scratch: Path, steps: int) -> Result:
    rows = prompts(data / "gsm8k", "question", GRPO_PROMPTS * (WARMUP + steps))
    arguments = trainer_arguments(scratch, steps, GRPO_PROMPTS * SAMPLES, parts)
    return Result(run_trainer(grpo_trainer(rows, distinct_words, GRPO_TOKENS, lora("CAUSAL_LM"), arguments))[0], [])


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


def our_losses(task: str, data: Path, scratch: Path, steps: int) -> Result:
    """The means over two updates of all the weights, from one short rollout, which is left for the peer."""

    def recorded(completion_ids: list[list[int]], **others: Any) -> list[float]:
        (scratch / "rollout.json").write_text(json.dumps(completion_ids))
        return arbitrary(completion_ids) if task == "grpo" else [0.0] * len(completion_ids)

    recipe = {"data.train": unfinished(data), "loss.kl": KL}
    recipe |= {
        "train": {"batch_size": FIXED_PROMPTS, "passes": 2, "learning_rate": RATE, "warmup": 0, "max_grad_norm": 0}
    }
    recipe |= {"task": task, "rollout.max_new_tokens": FIXED_TOKENS}
    if task == "grpo":
        _, [line] = run_regraft(scratch, 1, model=SMOL, rewards=[recorded], **recipe)
        return Result([], [line["loss"], line["grad_norm"]])
    scorer = str(scratch / "scorer")
    recipe |= {"critic": {"name": scorer, "learning_rate": RATE}, "rewards": [{"model": scorer}, recorded]}
    _, [line] = run_regraft(scratch, 1, model=GPT2, **recipe)
    return Result([], [line["loss"] - line["value_loss"], line["value_loss"]])


def arbitrary(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


def with_our_rollout(prompt_ids: Any, scratch: Path) -> Any:
    import torch

    return torch.cat([prompt_ids, torch.tensor(json.loads((scratch / "rollout.json").read_text()))], 1)


def peer_grpo_losses(data: Path, scratch: Path, steps: int) -> Result:
    table = unfinished(data)
    arguments = trainer_arguments(scratch, 1, FIXED_PROMPTS * SAMPLES) | FIXED | {"num_iterations": 2}
    trainer = grpo_trainer(table, arbitrary, FIXED_TOKENS, None, arguments)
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


WORKS = {
    "grpo": Work(
        "a GRPO step",
        "trl",
        our_grpo,
        peers("TRL", peer_grpo),
        "loss and gradient's norm on one rollout",
        1e-2,
        gap=relative,
        check=(partial(our_losses, "grpo"), peer_grpo_losses),
    ),
    "ppo": Work(
        "a PPO step",
        "trl-ppo",
        our_ppo,
        peers("TRL 1.9.2", peer_ppo),
        "policy's and critic's losses on one rollout",
        1e-2,
        partial(save_scorer, GPT2),
        relative,
        (partial(our_losses, "ppo"), peer_ppo_losses),
    ),
}
