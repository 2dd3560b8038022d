"""A reward step and a DPO step of SmolLM2-135M with LoRA, on 4 pairs."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harness import (
    SMOL,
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

PAIRS, RANK, MARK = 4, 16, "\n\nAssistant:"


class Policy(NamedTuple):
    """The language model that both sides train."""

    name: str = SMOL  # On the Hub, or a folder that `prepare` has saved beside the scratch folder.
    adapted_experts: tuple[str, ...] = ()  # The experts' weights that LoRA adapts, besides all linear layers.
    experts_implementation: str | None = None  # The peer's.

    def location(self, scratch: Path) -> str:
        folder = scratch.parent / self.name
        return str(folder) if folder.exists() else self.name

    def our_model(self, scratch: Path) -> dict[str, Any]:
        return {"name": self.location(scratch), "experts": bool(self.adapted_experts)}

    def peer_options(self) -> dict[str, Any]:
        """Neither side has a load-balancing loss."""
        loading = {"dtype": "float32", "experts_implementation": self.experts_implementation}
        return {"model_init_kwargs": loading, "router_aux_loss_coef": 0.0}

    def peer_adapter(self) -> Any:
        return lora("CAUSAL_LM", target_parameters=list(self.adapted_experts) or None)


def rows(data: Path, steps: int) -> list[dict[str, str]]:
    """The prompt is written out, as the two libraries would find its end in different ways."""
    pairs = []
    for row in shuffled_rows(data / "preferences/train.jsonl", PAIRS * (WARMUP + steps)):
        end = row["chosen"].rindex(MARK) + len(MARK)
        pairs.append({"prompt": row["chosen"][:end], "chosen": row["chosen"][end:], "rejected": row["rejected"][end:]})
    return pairs


def save_scorer(name: str, data: Path, scratch: Path, steps: int) -> None:
    """`name` under a seeded head, so that all sides start from the same scores."""
    import transformers

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = "<empty_output>" if name == SMOL else tokenizer.eos_token
    options = {"num_labels": 1, "dtype": "float32", "pad_token_id": tokenizer.pad_token_id}
    transformers.AutoModelForSequenceClassification.from_pretrained(name, **options).save_pretrained(scratch / "scorer")
    tokenizer.save_pretrained(scratch / "scorer")


def lora(kind: str, **options: Any) -> Any:
    import peft

    return peft.LoraConfig(task_type=kind, r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", **options)


def our_reward(data: Path, scratch: Path, steps: int) -> Result:
    recipe = {"model": {"name": scratch / "scorer", "add_eos": True}, "adapter.rank": RANK, "train.batch_size": PAIRS}
    model, lines = run_regraft(scratch, WARMUP + steps, task="reward", data={"train": rows(data, steps)}, **recipe)
    flops = 4 * layer_weights(model) * sum(line["tokens"] for line in lines[WARMUP:])
    return Result([line["seconds"] for line in lines[WARMUP:]], [lines[0]["loss"]], flops)


def peer_reward(parts: int, data: Path, scratch: Path, steps: int) -> Result:
    import datasets
    import trl

    settings = trl.RewardConfig(
        model_init_kwargs={"dtype": "float32"}, max_length=None, **trainer_arguments(scratch, steps, PAIRS, parts)
    )
    table = datasets.Dataset.from_list(rows(data, steps))
    seconds, losses = run_trainer(
        trl.RewardTrainer(str(scratch / "scorer"), settings, train_dataset=table, peft_config=lora("SEQ_CLS"))
    )
    return Result(seconds, losses[:1])


def our_dpo(policy: Policy, data: Path, scratch: Path, steps: int) -> Result:
    pairs = rows(data, steps)
    recipe = {"model": policy.our_model(scratch), "adapter.rank": RANK, "train.batch_size": PAIRS, "data.train": pairs}
    model, lines = run_regraft(scratch, WARMUP + steps, task="dpo", **recipe)
    sides = [[side for [side] in model.dialogues.answers(*pair.values())] for pair in pairs]
    scored = sum(len(side.labels) for pair in sides[PAIRS * WARMUP :] for side in pair)
    # Half the tokens are the reference's, at 2 operations for a weight, and half the policy's, at 4.
    flops = 3 * layer_weights(model) * sum(line["tokens"] for line in lines[WARMUP:])
    flops += 6 * model.backbone.network.lm_head.weight.numel() * scored
    start = model.reference()
    start.backbone.peft_model.base_model.disable_adapter_layers()
    chosen = float(start([pair[0] for pair in sides[:PAIRS]]).sum()) / PAIRS
    return Result([line["seconds"] for line in lines[WARMUP:]], [chosen, lines[0]["loss"]], flops)


def peer_dpo(policy: Policy, parts: int, data: Path, scratch: Path, steps: int) -> Result:
    import datasets
    import trl

    settings = trl.DPOConfig(
        max_length=None, **policy.peer_options(), **trainer_arguments(scratch, steps, PAIRS, parts)
    )
    table = datasets.Dataset.from_list(rows(data, steps))
    trainer = trl.DPOTrainer(
        policy.location(scratch), args=settings, train_dataset=table, peft_config=policy.peer_adapter()
    )
    seconds, chosen = run_trainer(trainer, "logps/chosen")
    return Result(seconds, [chosen[0], float(trainer.state.log_history[0]["loss"])])


def peers(side: Any) -> dict[str, Any]:
    return {"TRL, one pair at a time with accumulation": partial(side, PAIRS), "TRL": partial(side, 1)}


def dpo_work(title: str, policy: Policy, peer_sides: dict[str, Side], prepare: Side | None = None) -> Work:
    return Work(title, "trl", partial(our_dpo, policy), peer_sides, "first log-probabilities and loss", 1e-3, prepare)


WORKS = {
    "reward": Work(
        "a reward step", "trl", our_reward, peers(peer_reward), "first loss", 1e-3, partial(save_scorer, SMOL)
    ),
    "dpo": dpo_work("a DPO step", Policy(), peers(partial(peer_dpo, Policy()))),
}
