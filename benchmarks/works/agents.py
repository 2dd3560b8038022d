"""A GRPO step with a calculator, as examples/calculator.yaml begins. Both sides must sample about as much."""

import runpy
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import WARMUP, Result, Work, run_regraft, run_trainer, trainer_arguments
from works.preferences import RANK, lora
from works.rollouts import SAMPLES, our_result

MODEL, PROMPTS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 48
EXAMPLES = Path(__file__).parents[2] / "examples"
TEMPLATE, CALCULATOR = EXAMPLES / "chatml_tools.jinja", runpy.run_path(str(EXAMPLES / "calculator.py"))
RATE = 1e-6  # So that the two policies stay alike.


def variety(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """It differs within every group. By the real reward most would score alike, and we would skip those."""
    return [float(len(set(ids))) for ids in completion_ids]


def problems(steps: int) -> list[dict[str, Any]]:
    return CALCULATOR["problems"](PROMPTS * (WARMUP + steps))


def ours(data: Path, scratch: Path, steps: int) -> Result:
    recipe = {"model.name": MODEL, "model.chat_template": str(TEMPLATE), "adapter.rank": RANK}
    recipe |= {"tools": [CALCULATOR["calculate"]], "rewards": [variety], "data.train": problems(steps)}
    recipe |= {"train.batch_size": PROMPTS, "train.learning_rate": RATE}
    rollout = {"max_new_tokens": TOKENS, "max_turns": 2}
    model, lines = run_regraft(scratch, WARMUP + steps, task="grpo", rollout=rollout, **recipe)
    result = our_result(model, lines, PROMPTS * SAMPLES, (2 + 4) / 2, 2 + 4)
    return result._replace(values=[*result.values, 1 + fmean(line["tool_calls"] for line in lines)])


def peer(parts: int, options: dict[str, Any], data: Path, scratch: Path, steps: int) -> Result:
    import datasets
    import transformers
    import trl
    from trl.chat_template_utils import qwen3_template

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE.read_text(), qwen3_template  # Calls have its form.
    settings = trl.GRPOConfig(
        num_generations=SAMPLES,
        max_completion_length=3 * TOKENS,  # Its limit is for both turns and the result, so each turn gets its own.
        generation_kwargs={"max_new_tokens": TOKENS},
        max_tool_calling_iterations=1,
        learning_rate=RATE,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        **options,
        **trainer_arguments(scratch, steps, PROMPTS * SAMPLES, parts),
    )
    table, tools = datasets.Dataset.from_list(problems(steps)), [CALCULATOR["calculate"]]
    trainer = trl.GRPOTrainer(
        MODEL, variety, settings, table, None, tokenizer, peft_config=lora("CAUSAL_LM"), tools=tools
    )
    seconds, lengths = run_trainer(trainer, "completions/mean_length")
    calls = [line["tools/call_frequency"] for line in trainer.state.log_history if "tools/call_frequency" in line]
    return Result(seconds, [fmean(lengths), 1 + fmean(calls)])


# All rows at once take over 24 GB with four prompts.
PEERS = {
    "TRL, 4 rows at a time with accumulation": partial(peer, 4, {}),
    "TRL, the same with continuous batching": partial(peer, 4, {"use_transformers_continuous_batching": True}),
}
WORKS = {"tools": Work("a GRPO step with a tool", "trl", ours, PEERS, "mean length", 0.2)}
