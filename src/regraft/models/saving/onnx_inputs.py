"""From texts to an exported graph's inputs. The model card shows this code, so it imports nothing of regraft's."""

from typing import Any

import numpy as np


def encode(tokenizer: Any, prompt: dict[str, Any], rows: list[dict[str, str]]) -> dict[str, Any]:
    """The graph's inputs. `prompt` is one of `onnx.prompts` in regraft.json, and each row fills its template."""
    tokenizer.enable_truncation(prompt["max_length"], direction=tokenizer.truncation["direction"])
    template = prompt["template"]
    batch = tokenizer.encode_batch([template.format(**r) if template else (r["query"], r["document"]) for r in rows])
    ids, mask, types = np.array([(row.ids, row.attention_mask, row.type_ids) for row in batch], np.int64).swapaxes(0, 1)
    if ending := prompt["ending"]:  # A text that was cut still ends as the template does.
        for index in np.flatnonzero([len(row.overflowing) for row in batch]):
            ids[index, -len(ending) :] = ending
    is_pooled = np.arange(ids.shape[1]) >= np.minimum(prompt["pool_from"], mask.sum(1, keepdims=True) - 1)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types, "pooling_mask": mask * is_pooled}
