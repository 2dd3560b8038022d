"""One forward call of a backbone: the arguments for a packed row or a padded batch, and how to read the result."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.tokens import Tokens
from regraft.engine.attention import PackedRow, mask_carrying
from regraft.engine.devices import to_device
from regraft.engine.layout import Indices, pack


@dataclass(frozen=True)
class ForwardCall:
    arguments: dict[str, Any]
    paths: list[Indices]  # For each sequence, where its tokens are in the flattened output.

    @property
    def size(self) -> int:
        return int(self.arguments["input_ids"].numel())


class _StopForward(Exception):
    """Carries a layer's input out of a forward pass."""


def capture_input(layer: nn.Module, forward: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Run `forward` until it calls `layer`, and return that layer's input and True. Else its own result and False."""
    caller = threading.get_ident()

    def stop(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and threading.get_ident() == caller:
            raise _StopForward(inputs[0])

    with layer.register_forward_pre_hook(stop):
        try:
            return forward(), False
        except _StopForward as stopped:
            return stopped.args[0], True


def transformer_layers(network: nn.Module, depth: int) -> nn.ModuleList | None:
    return next((m for m in network.modules() if isinstance(m, nn.ModuleList) and len(m) == depth), None)


class Trunk:
    """A transformers model that returns hidden states, and the facts about it that a call needs."""

    def __init__(self, network: Any, autocast: torch.dtype | None = None) -> None:
        self.network, self.autocast = network, autocast
        self.config = network.config.get_text_config()
        self.argument_names = set(inspect.signature(network.forward).parameters)
        self.depth: int = getattr(self.config, "num_hidden_layers", 1)
        self.pad_id: int | None = getattr(self.config, "pad_token_id", None)
        # RoBERTa and its relatives count positions from just after the pad id.
        table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
        padding_index = getattr(table, "padding_idx", None)
        self.first_position: int = 0 if padding_index is None else padding_index + 1
        positions = getattr(self.config, "max_position_embeddings", None) or 0
        self.max_positions: int | None = positions - self.first_position if positions > 0 else None
        # LongRoPE changes the frequencies of a whole call once any position in it passes a length.
        rotary = getattr(self.config, "rope_parameters", None) or {}
        self.rotary_switches: list[int] = [
            scaling["original_max_position_embeddings"]
            for scaling in (rotary, *rotary.values())
            if isinstance(scaling, dict) and scaling.get("rope_type") == "longrope"
        ]
        self.default_attention = self.attention
        self.int8 = False

    @property
    def attention(self) -> Any:
        return self.network.config._attn_implementation

    @property
    def device(self) -> torch.device:
        return torch.device(self.network.device)

    @property
    def gradient_checkpointing(self) -> bool:
        return any(getattr(module, "gradient_checkpointing", False) is True for module in self.network.modules())

    @property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size)

    def packed(self, sequences: Sequence[Tokens], share_prefixes: bool) -> ForwardCall:
        row = pack(sequences, share_prefixes)
        mask = mask_carrying(PackedRow(row, self.device), len(row.ids))
        return ForwardCall(self.row_arguments(row.ids, row.segments, torch.from_numpy(row.positions), mask), row.paths)

    def row_arguments(
        self, ids: Indices | Tensor, segments: Indices | Tensor, positions: Tensor, mask: Tensor
    ) -> dict[str, Any]:
        positions = to_device(positions[None], self.device) + self.first_position
        return self._arguments(ids[None], segments[None], mask) | {"position_ids": positions}

    def padded(self, sequences: Sequence[Tokens]) -> ForwardCall:
        lengths = np.array([len(sequence) for sequence in sequences])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        pad_id = self.pad_id if self.pad_id is not None and 0 <= self.pad_id < self.vocab_size else 0
        ids, segments = np.full(is_token.shape, pad_id), np.zeros(is_token.shape, np.int64)
        ids[is_token] = np.concatenate([sequence.ids for sequence in sequences])
        segments[is_token] = np.concatenate([s.segments or np.zeros(len(s), np.int64) for s in sequences])
        visible_lengths = lengths - [sequence.masked_tail for sequence in sequences]
        is_visible = np.arange(lengths.max()) < visible_lengths[:, None]
        arguments = self._arguments(ids, segments, to_device(is_visible.astype(np.int64), self.device))
        return ForwardCall(arguments, np.split(np.flatnonzero(is_token), lengths.cumsum()[:-1]))

    def run(self, call: ForwardCall, layers: Sequence[int] | None = None) -> Tensor:
        """[tokens, layers, width] after each of `layers`, counted from 1; by default after the last alone."""
        layers = layers or [self.depth]
        with self.autocasting():
            if list(layers) == [self.depth]:
                return _flat(self.network(**call.arguments).last_hidden_state)
            output = self.network(**call.arguments, output_hidden_states=True)
        states = [output.last_hidden_state if i == self.depth else output.hidden_states[i] for i in layers]
        return torch.cat([_flat(state) for state in states], 1)

    def router_logits(self, call: ForwardCall) -> Tensor:
        """The MoE routers' logits, [tokens, routers, experts]."""
        with self.autocasting():
            output = self.network(**call.arguments, output_router_logits=True)
        logits = torch.stack([router.reshape(call.size, -1).float() for router in output.router_logits], 1)
        # FSDP fetches a layer's weights for the backward pass only when that comes through the layer's output.
        return logits + 0 * _flat(output.last_hidden_state)[..., :1]

    def run_until(self, call: ForwardCall, layer: int) -> Tensor:
        """`run(call, [layer])`, without computing the later layers. The probe tells whether that is right."""
        layers = transformer_layers(self.network, self.depth)
        if layers is None:
            return self.run(call, [layer])
        states, captured = capture_input(layers[layer], lambda: self.run(call, [layer]))
        return _flat(states) if captured else states

    @contextmanager
    def plain_attention(self, name: str | None = None) -> Iterator[None]:
        """Switch to transformers' own attention, for code that knows nothing of packed rows."""
        current = self.attention
        self.set_attention(name or self.default_attention)
        try:
            yield
        finally:
            self.set_attention(current)

    def set_attention(self, name: str) -> None:
        """Set the text model's attention implementation. Vision and audio towers keep theirs."""
        config = self.network.config
        text_keys = [key for key in config.sub_configs if getattr(config, key) is self.config]
        self.network.set_attn_implementation(dict.fromkeys(["", *text_keys], name) if text_keys else name)

    def autocasting(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    def _arguments(self, ids: Indices | Tensor, segments: Indices | Tensor, mask: Tensor) -> dict[str, Any]:
        arguments: dict[str, Any] = {"input_ids": to_device(ids, self.device), "attention_mask": mask}
        # GPT-2 takes token types too, but would add word embeddings for them.
        if "token_type_ids" in self.argument_names and getattr(self.config, "type_vocab_size", None):
            arguments["token_type_ids"] = to_device(segments, self.device)
        if "use_cache" in self.argument_names:
            arguments["use_cache"] = False
        return arguments


def _flat(states: Tensor) -> Tensor:
    """[batch, length, width] in any precision, as [tokens, 1, width] in fp32."""
    return states.flatten(0, 1)[:, None].float()
