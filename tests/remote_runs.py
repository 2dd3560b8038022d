"""Short runs that sample on a server."""

from statistics import fmean

from transformers import AutoModelForCausalLM

import tiny
from runs import train

ROWS = [{"prompt": f"the {animal} is"} for animal in tiny.ANIMALS]
LM = {"auto": AutoModelForCausalLM, "initializer_range": 0.3}


def high_tokens(completion_ids):
    return [fmean(token >= 200 for token in ids) for ids in completion_ids]


def run(folder, port, output="run", task="grpo", **settings):
    defaults = {"rollout__max_new_tokens": 5, "rollout__samples": 4, "train__batch_size": 4, "train__max_steps": 3}
    defaults |= {"adapter__rank": 8, "train__learning_rate": 1e-2} | (
        {} if task == "distill" else {"rewards": [high_tokens]}
    )
    defaults |= {"rollout__server": f"http://127.0.0.1:{port}"} if port else {}
    return train(folder, ROWS, output, task, **defaults | settings)[1]
