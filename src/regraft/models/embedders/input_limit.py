"""How much of a text an embedder reads, found without loading its weights."""

import math
from collections.abc import Callable

import torch

from regraft.engine.passes import Trunk
from regraft.inputs.text import LENGTH_CAP, TextEncoder, split_prompt
from regraft.inputs.tokenizer import end_token, plain_ids
from regraft.models.embedders.embedder import embedder_family, find_description, prompt_of
from regraft.models.embedders.multi_vector import add_markers
from regraft.models.embedders.settings import EmbedderSettings
from regraft.models.loading.network import load_config, quiet_transformers, trunk_class
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import find_tokenizer, make_lowercase


def input_limit(source: Source, settings: EmbedderSettings, role: str | None) -> tuple[Callable[[str], int], int]:
    """A function that counts the tokens which a text adds to the prompt and special tokens, and how many fit."""
    description, tokenizer = find_description(source)[0], find_tokenizer(source, settings)[0]
    chosen = description.settings | settings.model_dump(exclude_none=True)
    if description.lowercase:
        make_lowercase(tokenizer)
    add_markers(tokenizer, description.reading.get("markers", ()))
    positions = _max_positions(source, settings) or math.inf
    max_length = int(min(chosen.get("max_length") or min(tokenizer.model_max_length, LENGTH_CAP), positions))
    longest = positions if embedder_family(source, settings) == "tokens" else max_length
    limit = int(min(description.lengths.get(str(role), max_length), longest))
    # Whether an EOS is added may be known only once the model is loaded, so room is always kept for one.
    encoder = TextEncoder(tokenizer, limit, add_eos=end_token(tokenizer) is not None)
    prompts = description.settings.get("prompts", {}) | settings.prompts.model_dump(exclude_none=True)
    prefix, suffix = split_prompt(prompt_of(role, description, {"query": "", "document": ""} | prompts))
    prefix_length, ending = encoder.measure_template(prefix, suffix)
    overhead = prefix_length + len(ending)

    def count(text: str) -> int:
        return max(len(encoder.add_special_tokens(plain_ids(tokenizer, [prefix + text + suffix])[0])) - overhead, 0)

    return count, limit - overhead


@quiet_transformers()
def _max_positions(source: Source, settings: EmbedderSettings) -> int | None:
    config = load_config(source, settings)
    with torch.device("meta"):
        network = trunk_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
    return Trunk(network).max_positions
