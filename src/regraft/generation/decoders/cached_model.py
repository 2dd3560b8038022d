"""Runs cohorts through a model's own forward, with its own cache."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from regraft.core.media import vocabulary_ids
from regraft.core.tokens import Tokens
from regraft.engine.devices import to_device
from regraft.engine.encoder_decoder import EncoderDecoder
from regraft.engine.layout import Indices, pack
from regraft.engine.media.splicing import media_layout
from regraft.engine.passes import ForwardCall, Trunk
from regraft.engine.patching import replace_layer
from regraft.engine.unpadding import TokenMap, UnpaddedBatch
from regraft.generation.decoders.cohorts import Cohort


class CachedModel:
    """It does as it is asked. `cache_trial` finds out what gives the right results in a model."""

    def __init__(self, trunk: Trunk, unpads: bool) -> None:
        self.trunk, self._unpads = trunk, unpads
        self._decoder = trunk.network.decoder if isinstance(trunk.network, EncoderDecoder) else trunk.network
        self._cache_name = "state" if _takes(self._decoder, "state") else "cache"
        self._takes_positions = _takes(self._decoder, "position_ids")
        # BART and its kin take no positions: their position embeddings count on from the length of the cache.
        counting_layers = [layer for layer in self._decoder.modules() if _takes(layer, "cache_length")]
        self._counting_layers = [] if self._takes_positions else counting_layers
        self._returns_cache, self._state_attributes = True, list[tuple[nn.Module, str]]()

    def find_state(self) -> None:
        """RecurrentGemma returns no cache: it fills the one that it is given, and keeps more in its layers."""
        before = {(layer, name): value for layer in self._decoder.modules() for name, value in vars(layer).items()}
        self._returns_cache = self.prefill(self.trunk.trial_sequences()[:1])[1].cache is not None
        if not self._returns_cache:
            changed = [attribute for attribute, value in before.items() if getattr(*attribute) is not value]
            self._state_attributes = [attribute for attribute in changed if isinstance(getattr(*attribute), Tensor)]

    def prefill(self, prompts: Sequence[Tokens], count: Callable[[int], None] | None = None) -> tuple[Tensor, Cohort]:
        """Each prompt's last state, and their cohort. The longest prompt must be the first.

        `count` is told before the pass how many tokens its linear layers will compute.
        """
        trunk, layout = self.trunk, None
        call = trunk.unpadded(prompts, True) if self._unpads else trunk.padded(prompts)
        if self._unpads:
            tokens = TokenMap(list(_pad_left(pack(prompts, True).paths)), trunk.device)
            layout = UnpaddedBatch([tokens, *call.layout.maps[1:]], shares_inputs=True)
        cache = None if self._returns_cache else DynamicCache(config=self._decoder.config)
        lengths, source_lengths = list(map(len, prompts)), [prompt.source_length for prompt in prompts]
        cohort = Cohort(cache, [None] * len(self._state_attributes), lengths, source_lengths)
        arguments = self._arguments(_pad_left([vocabulary_ids(prompt.ids) for prompt in prompts]), lengths)
        if count:
            count(call.size)
        paths = [(row + 1) * lengths[0] + np.arange(-length, 0) for row, length in enumerate(lengths)]
        media = media_layout(prompts, paths)
        with trunk.running(ForwardCall(arguments, paths, layout, media)) as arguments:
            cohort.position_shifts = media.position_shifts if media else []
            if isinstance(trunk.network, EncoderDecoder):
                arguments = trunk.network.with_sources(arguments, call.arguments)
                self._blank_source = torch.zeros_like(arguments["encoder_hidden_states"][0, 0])
            return self._run(arguments, cohort), cohort

    def extend(self, cohort: Cohort, ids: Sequence[Sequence[int]], position_shifts: Sequence[int] = ()) -> Tensor:
        """Add as many tokens to each row of the cohort, in place, and return each row's last state."""
        cohort.lengths = [length + len(ids[0]) for length in cohort.lengths]
        arguments = self._arguments(np.array(ids), cohort.lengths)
        if any(position_shifts):
            arguments["position_ids"] += to_device(position_shifts, self.trunk.device)[:, None]
        if all(getattr(cohort.cache, "is_linear", None) or [False]):  # With no keys, there is no past to mask.
            del arguments["attention_mask"]
        if source_width := max(cohort.source_lengths):
            # Cross-attention has its keys and values in the cache, and reads only the shape of the encoder's states.
            mask = (np.arange(source_width) < np.array(cohort.source_lengths)[:, None]).astype(np.int64)
            states = self._blank_source.expand(*mask.shape, -1)
            arguments |= self.trunk.network.cross_attention_arguments(states, to_device(mask, self.trunk.device))
        padding = (max(cohort.lengths) - np.array(cohort.lengths)).tolist()
        with self.trunk.autocasting(), ExitStack() as undo:
            for layer in self._counting_layers if any(padding) else ():
                undo.enter_context(replace_layer(layer, partial(_embed_positions, layer.forward, padding)))
            return self._run(arguments, cohort)

    def _arguments(self, ids: Indices, lengths: list[int]) -> dict[str, Tensor]:
        """`ids` are the last tokens of rows of these lengths."""
        positions = np.arange(-max(lengths), 0) + np.array(lengths)[:, None]
        arguments = {"input_ids": ids, "attention_mask": (positions >= 0).astype(np.int64)}
        if self._takes_positions:
            arguments["position_ids"] = positions[:, -ids.shape[1] :].clip(0) + self.trunk.first_position
        return {name: to_device(values, self.trunk.device) for name, values in arguments.items()}

    def _run(self, arguments: dict[str, Tensor], cohort: Cohort) -> Tensor:
        for (layer, name), state in zip(self._state_attributes, cohort.layer_states, strict=True):
            setattr(layer, name, state)
        output = self._decoder(**arguments, **{self._cache_name: cohort.cache}, use_cache=True)
        cohort.cache = output.get(self._cache_name, cohort.cache)
        cohort.layer_states = [getattr(layer, name) for layer, name in self._state_attributes]
        # A copy, since a view would keep the states of all the other tokens.
        return torch.as_tensor(output.last_hidden_state[:, -1]).to(torch.float32, copy=True)


def _takes(layer: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(layer.forward).parameters


def _pad_left(rows: Sequence[Sequence[int] | Indices]) -> Indices:
    """Pad with the first value of the first row, which is the longest. So padding is never a token's first place."""
    return np.stack([np.pad(row, (len(rows[0]) - len(row), 0), constant_values=rows[0][0]) for row in rows])


def _embed_positions(forward: Callable[..., Tensor], padding: list[int], *args: Any, **kwargs: Any) -> Tensor:
    """Call a position embedding once for each amount of padding, as if the cache were shorter by that."""
    arguments = inspect.signature(forward).bind(*args, **kwargs).arguments
    counts = {name: arguments[name] for name in ("cache_length", "position_ids") if arguments.get(name) is not None}
    outputs = {pad: forward(**arguments | {name: n - pad for name, n in counts.items()}) for pad in set(padding)}
    return torch.stack([outputs[pad].expand(len(padding), -1, -1)[row] for row, pad in enumerate(padding)])
