"""The trunk of an encoder-decoder. Its encoder reads each distinct source once, for all of that source's targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.tokens import Tokens
from regraft.engine.devices import to_device
from regraft.engine.layout import pack
from regraft.engine.passes import ForwardCall, Trunk
from regraft.engine.unpadding import TokenMap, UnpaddedBatch


class EncoderDecoder(nn.Module):
    """A model's encoder and decoder without its head. transformers has no such module within T5's class."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.encoder = getattr(network.get_encoder(), "text_model", network.get_encoder())  # Without a vision tower.
        self.decoder = network.get_decoder()
        self.config = getattr(self.decoder, "config", network.config)
        self.masks_sources = True  # Whether the decoder takes a mask for the sources' padding.

    @property
    def training(self) -> bool:
        """This is not among the model's modules, so the model's `train` and `eval` reach only its parts."""
        return bool(self.decoder.training)

    @training.setter
    def training(self, mode: bool) -> None:
        pass

    @property
    def device(self) -> Any:
        return self.decoder.device

    @property
    def dtype(self) -> Any:
        return self.decoder.dtype

    def get_input_embeddings(self) -> Any:
        return self.encoder.get_input_embeddings()

    def get_output_embeddings(self) -> None:
        return None

    def set_attn_implementation(self, name: str) -> None:
        for stack in (self.encoder, self.decoder):
            stack.set_attn_implementation(name)

    def forward(self, **arguments: Any) -> Any:
        """The arguments have the whole model's names. `source_rows` has each target's index among the sources."""
        targets = {name: arguments[f"decoder_{name}"] for name in ("input_ids", "attention_mask")}
        return self.decoder(**self.with_sources(targets, arguments), use_cache=False)

    def with_sources(self, targets: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """The decoder's arguments: `targets`, and each one's source from among `forward`'s arguments."""
        states, mask = self.source_states(arguments), arguments["attention_mask"]
        if (rows := arguments.get("source_rows")) is not None:
            states, mask = states.index_select(0, rows), mask.index_select(0, rows)
        return targets | self.cross_attention_arguments(states, mask)

    def source_states(self, arguments: dict[str, Any]) -> Tensor:
        output = self.encoder(input_ids=arguments["input_ids"], attention_mask=arguments["attention_mask"])
        return torch.as_tensor(output.last_hidden_state)

    def cross_attention_arguments(self, states: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return {"encoder_hidden_states": states} | ({"encoder_attention_mask": mask} if self.masks_sources else {})


class EncoderDecoderTrunk(Trunk):
    """Its states, config and `max_positions` are the decoder's."""

    def __init__(self, network: EncoderDecoder, autocast: torch.dtype | None = None) -> None:
        super().__init__(network, autocast)
        self.max_positions = _table_size(self.config, "decoder")
        self.max_source_positions = _table_size(network.encoder.config, "encoder")
        # The decoder may have a vocabulary of its own, and a copy of the config that misses added tokens.
        self._vocab_size = len(network.decoder.get_input_embeddings().weight)

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    def trial_sequences(self) -> list[Tokens]:
        """The two that begin alike share a source. No two of the call's token maps have the same number of cells."""
        first, second, third = super().trial_sequences()
        long, short = (Tokens(ids[: self.max_source_positions]) for ids in (third.ids + second.ids[2:], first.ids[3:]))
        return [replace(first, source=long), replace(second, source=short), replace(third, source=long)]

    def padded(self, sequences: Sequence[Tokens]) -> ForwardCall:
        return self._call(sequences, _sources_of(sequences))

    def unpadded(self, sequences: Sequence[Tokens], share_prefixes: bool) -> ForwardCall:
        """Its maps are for the targets, for the encoder's batch, and for the sources as cross-attention gets them."""
        sources, rows = _sources_of(sequences), list(range(len(sequences)))
        if share_prefixes:
            distinct: dict[Tokens, int] = {}
            rows = [distinct.setdefault(source, len(distinct)) for source in sources]
            sources = list(distinct)
        call, source_paths = self._call(sequences, sources), pack(sources, False).paths
        if len(sources) < len(sequences):
            call.arguments["source_rows"] = to_device(np.array(rows), self.device)
        paths = pack(sequences, share_prefixes).paths, source_paths, [source_paths[row] for row in rows]
        return replace(call, layout=UnpaddedBatch([TokenMap(batch, self.device) for batch in paths]))

    def _call(self, sequences: Sequence[Tokens], sources: Sequence[Tokens]) -> ForwardCall:
        targets = super().padded(sequences)
        arguments = {f"decoder_{name}": targets.arguments[name] for name in ("input_ids", "attention_mask")}
        return replace(targets, arguments=arguments | self._source_arguments(sources) | {"use_cache": False})

    def _source_arguments(self, sources: Sequence[Tokens]) -> dict[str, Any]:
        arguments = super().padded(sources).arguments
        return {name: arguments[name] for name in ("input_ids", "attention_mask")}


def _sources_of(sequences: Sequence[Tokens]) -> list[Tokens]:
    sources = [sequence.source for sequence in sequences if sequence.source is not None]
    if len(sources) < len(sequences):
        raise ValueError("Each sequence of an encoder-decoder needs a `source`.")
    return sources


def _table_size(config: Any, stack: str) -> int | None:
    """How many positions the encoder or the decoder has. None if they are relative, and so have no limit."""
    names = [f"max_{stack}_position_embeddings", "max_position_embeddings"]
    if stack == "decoder":
        names.append("max_target_positions")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
