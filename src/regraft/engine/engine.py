"""Runs any number of sequences through a backbone, with results that do not depend on how they are batched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from regraft.core.errors import ModelError, SettingsError
from regraft.core.tokens import Tokens
from regraft.engine import probe
from regraft.engine.budgets import Budgets, budgets_within, token_costs
from regraft.engine.cpu.dropout import use_quick_dropout
from regraft.engine.cpu.mlp import use_lean_gates
from regraft.engine.devices import default_max_tokens, free_memory, to_device
from regraft.engine.layout import Indices, group_by_size, micro_batches, partition
from regraft.engine.parallel.sequence_parallel import run_split
from regraft.engine.parallel.world import World
from regraft.engine.passes import ForwardCall, Trunk
from regraft.engine.replay import run_with_replay

# What one more padded call costs, in tokens.
CPU_SLACK, ACCELERATOR_SLACK = 32, 2048

# Up to so many budgets of tokens, the last micro-batch keeps its activations. Beyond, that saves little time.
FEW_BUDGETS = 3
CPU_PASS = 1024  # Tokens enough for a CPU's products to run at full speed.
STRETCH = 1.5  # A prefix tree stays in one pass, over the budget, if it has at most so many times its longest path.
FILL = 0.85  # The ranks' parts never come out quite even, and one that is over the budget would be replayed.


@dataclass(frozen=True)
class Hidden:
    """The hidden states of one micro-batch."""

    states: Tensor  # [tokens, layers, width], fp32
    sequences: Sequence[Tokens]
    paths: list[Indices]  # For each sequence, the rows of `states` that are its tokens.

    def each(self) -> tuple[Tensor, ...]:
        """For each sequence, [its tokens, layers, width]."""
        return torch.split(self.take(np.concatenate(self.paths)), [len(path) for path in self.paths])

    def take(self, rows: Indices) -> Tensor:
        return self.states.index_select(0, to_device(rows, self.states.device))


Reader = Callable[[Hidden], Tensor | Sequence[Tensor]]


class Engine:
    def __init__(
        self,
        network: Any,
        *,
        force_padded: bool = False,
        bidirectional: bool = False,
        autocast: torch.dtype | None = None,
        max_tokens: int | None = None,
        world: World | None = None,
    ) -> None:
        """`network` is a transformers model without a head, in evaluation mode."""
        self.trunk = Trunk(network)
        self.world = world or World(self.trunk.device)
        self.trunk.autocast = autocast
        self.decoder = self.causal = probe.is_causal(self.trunk)
        if bidirectional and self.decoder:
            self._open_attention()
        self.verdict = probe.choose_path(self.trunk, self.causal, force_padded)
        if self.world.sequence_parallel:
            self._refuse_unsplittable()
        self.width = probe.width(self.trunk)
        self.max_tokens = max_tokens or default_max_tokens(self.trunk.depth * self.width)
        self.auto_budget = not max_tokens  # Neither the user's, nor lowered for want of memory.
        self.budgets: Budgets | None = None  # On a GPU, until it has run out of memory.
        self.size_budgets()
        self.tokens = 0  # Computed so far, padding included and replays not.
        self.padded_tokens = 0  # What the same would have taken, had each request been one padded batch.
        self.maps_several_times = False  # Whether one loss may take the results of several calls of `map`.
        self.is_trained = False
        self._random_in_training = True
        self._trained: list[Tokens] | None = None

    def size_budgets(self, spoken_for: int = 0) -> None:
        """From a GPU's free memory, less the bytes that are `spoken_for`. Every process must call this."""
        trunk = self.trunk
        if trunk.device.type == "cuda":
            costs = token_costs(trunk.config, bool(trunk.autocast), trunk.gradient_checkpointing)
            self.budgets = budgets_within(min(self.world.all_gather(free_memory(trunk.device) - spoken_for)), costs)
            self.max_tokens = self.budgets.training if self.auto_budget else self.max_tokens

    @property
    def inference_max_tokens(self) -> int:
        """The budget of a pass without a gradient."""
        return max(self.budgets.inference, self.max_tokens) if self.budgets and self.auto_budget else self.max_tokens

    def prepare_for_training(self) -> None:
        """Call once adapters are attached, since they may bring dropout of their own."""
        network, self.is_trained = self.trunk.network, True
        use_quick_dropout(network)
        if self.trunk.device.type == "cpu" and not self.world.sharded:
            use_lean_gates(network, wanted=not self.trunk.gradient_checkpointing)  # They would keep what that lets go.
        was_training = network.training
        network.train()
        self._random_in_training = probe.is_random(self.trunk)
        network.train(was_training)

    def split(self, examples: Sequence[Sequence[Tokens]]) -> list[list[int]]:
        """Indices of examples, in batches that `map` runs without replays. An example's sequences stay together."""
        dp_size = self.world.dp_size
        return micro_batches(
            examples, self.max_tokens if dp_size == 1 else int(self.max_tokens * dp_size * FILL), self._shares_prefixes
        )

    @contextmanager
    def raised_budget(self, tokens: int) -> Iterator[None]:
        """For one example's prefix tree, which may take as much as one sequence could. Split, it would share less."""
        budget = self.max_tokens
        self.max_tokens = max(budget, tokens) if self.auto_budget and self._shares_prefixes else budget
        try:
            yield
        finally:
            self.max_tokens = budget

    @contextmanager
    def recording_trained(self) -> Iterator[list[Tokens]]:
        """Yield a list that gains each sequence which is mapped with a gradient."""
        self._trained = []
        try:
            yield self._trained
        finally:
            self._trained = None

    def map(
        self,
        sequences: Sequence[Tokens],
        read: Reader,
        layers: Sequence[int] | None = None,
        longest: int | None = None,
        routers: bool = False,
    ) -> Tensor:
        """[sequences, ...]: what `read` makes of each sequence's states after `layers` (default: the last).

        With `longest`, each result may have a length of its own, and is filled up to that one with zeros.
        With `routers`, a mixture's router logits stand for the states, with a layer for each router.
        The result is differentiable, in the memory of one micro-batch: if there are several, they
        are replayed in the backward pass, with the random state that they first had.
        Every process must ask for the same sequences. Each computes its part, and gets the whole result.
        """
        places = list(range(len(sequences)))
        if self._trained is not None and torch.is_grad_enabled():
            self._trained += sequences
        run = self.trunk.router_logits if routers else partial(self._states, layers)
        self.padded_tokens += len(sequences) * max(map(len, sequences))
        if self._deterministic:
            distinct: dict[Tokens, int] = {}
            places = [distinct.setdefault(sequence, len(distinct)) for sequence in sequences]
            sequences = list(distinct)
        mine = partition(sequences, self.world.dp_size, self._shares_prefixes)[self.world.dp_rank]
        batches, budget = self._batches([sequences[i] for i in mine])
        calls = [call for batch in batches for call in self._plan(sequences, [mine[i] for i in batch], budget)]
        count, replays = len(calls), len(batches) > 1
        if self.world.fsdp:  # Each pass fetches weights from all the others, so all must make as many, in one way.
            count, replays = map(max, zip(*self.world.all_gather((count, replays)), strict=True))
        # FSDP takes a replay that follows a kept pass's backward for part of that pass, and loses its gradient.
        repeated = count if (self.world.fsdp and self.maps_several_times) else 0
        if replays:
            keeps_last = not self.world.fsdp and sum(call.size for _, call in calls) <= FEW_BUDGETS * budget
            repeated = count - keeps_last
        shortest = min(range(len(sequences)), key=lambda i: len(sequences[i]))
        results = []
        for number in range(count):
            members, call = calls[number] if number < len(calls) else self._plan(sequences, [shortest])[0]
            work = partial(self._read, [sequences[i] for i in members], call, read, run, longest)
            result = (
                run_with_replay(work, self.trunk.device)
                if torch.is_grad_enabled() and number < repeated
                else work(None)
            )
            results.append(result if number < len(calls) else result[:0])
        order = [i for members, _ in calls for i in members]
        whole = self.world.gather(torch.cat(results) if results else None, order, len(sequences))
        return whole.index_select(0, to_device(places, whole.device))

    def run_with_head(self, network: Any, sequence: Tokens) -> Any:
        """The output of `network`, which is this trunk under a head of its own, for one sequence."""
        [(_, call)] = self._plan([sequence], [0])
        with self.trunk.autocasting():
            return network(**call.arguments)

    def _batches(self, sequences: Sequence[Tokens]) -> tuple[list[list[int]], int]:
        """Indices of sequences in micro-batches, and the budget. A full one is last, as it may not be replayed."""
        learns, shares = torch.is_grad_enabled(), self._shares_prefixes
        budget, examples = self.max_tokens if learns else self.inference_max_tokens, [[own] for own in sequences]
        is_ours = self.auto_budget and self.trunk.device.type == "cpu"
        batches = micro_batches(examples, budget, shares, shortest_first=learns)
        if is_ours and shares and len(batches) > 1:
            stretched = int(STRETCH * max(map(len, sequences)))
            if len(whole := micro_batches(examples, stretched, shares)) == 1:
                return whole, stretched
        if learns and len(batches) > 1:
            kept = batches[0] if len(batches) <= FEW_BUDGETS else []
            rest = sorted({*range(len(examples))} - {*kept})
            smaller = micro_batches(
                [examples[i] for i in rest], min(budget, CPU_PASS) if is_ours and not shares else budget, shares
            )
            batches = [[rest[i] for i in batch] for batch in smaller] + [kept] * bool(kept)
        return batches, budget

    def _states(self, layers: Sequence[int] | None, call: ForwardCall) -> Tensor:
        early = layers is not None and len(layers) == 1 and layers[0] < self.trunk.depth and self._can_stop_early
        run = (
            partial(self.trunk.run_until, layer=layers[0])
            if layers and early
            else partial(self.trunk.run, layers=layers)
        )
        return run_split(run, call, self.world) if self.world.sequence_parallel else run(call)

    def _refuse_unsplittable(self) -> None:
        heads, count = self.trunk.config.num_attention_heads if self.verdict.path == "packed" else 0, self.world.tp_size
        if not heads or self.trunk.rotary_switches:
            reason = "its rotary frequencies depend on a call's length" if heads else self.verdict.reason
            raise SettingsError(f"parallel.sequence cannot split this model's rows: {reason}.")
        if heads % count:
            raise SettingsError(f"parallel.sequence={count} must divide the model's {heads} attention heads.")

    def _read(
        self,
        sequences: Sequence[Tokens],
        call: ForwardCall,
        read: Reader,
        run: Callable[[ForwardCall], Tensor],
        longest: int | None,
        anchor: Tensor | None,
    ) -> Tensor:
        found = read(Hidden(run(call), sequences, call.paths))
        if len(found) != len(sequences):
            raise ValueError(f"`read` must give a result for each of {len(sequences)} sequences, not {len(found)}.")
        if longest is not None:
            found = pad_sequence([*found, found[0].new_zeros(longest, *found[0].shape[1:])], batch_first=True)[:-1]
        result = found if isinstance(found, Tensor) else torch.stack(list(found))
        # A replay must have something to differentiate, even where all the weights are frozen.
        return (
            result + anchor.sum()
            if anchor is not None and torch.is_grad_enabled() and not result.requires_grad
            else result
        )

    def _plan(
        self, sequences: Sequence[Tokens], batch: list[int], budget: int = 0
    ) -> list[tuple[list[int], ForwardCall]]:
        """The calls that one micro-batch takes, each with the indices of its sequences."""
        longest = max(len(sequences[i]) for i in batch)
        if self.trunk.max_positions is not None and longest > self.trunk.max_positions:
            name = self.trunk.network.config.name_or_path
            raise ModelError(
                f"A sequence of {longest} tokens is over the model's limit of {self.trunk.max_positions}, in {name}."
            )
        plan: list[tuple[list[int], ForwardCall]] = []
        regimes = {i: self._regime(sequences[i]) for i in batch}
        for _, group in groupby(sorted(batch, key=regimes.__getitem__), regimes.__getitem__):
            members = list(group)
            if self.verdict.path == "packed":
                plan.append((members, self.trunk.packed([sequences[i] for i in members], self._shares_prefixes)))
                continue
            slack = CPU_SLACK if self.trunk.device.type == "cpu" else ACCELERATOR_SLACK
            for alike in group_by_size([(len(sequences[i]), 1) for i in members], slack, budget):
                padded = [members[i] for i in alike]
                plan.append((padded, self.trunk.padded([sequences[i] for i in padded])))
        self.tokens += sum(call.size for _, call in plan)
        return plan

    def _regime(self, sequence: Tokens) -> int:
        """Sequences may be in one call only if this is equal."""
        if not self.verdict.pads:
            return len(sequence)
        return sum(len(sequence) > length for length in self.trunk.rotary_switches)

    def _open_attention(self) -> None:
        network = self.trunk.network
        network.config.is_causal = self.trunk.config.is_causal = False
        for module in network.modules():
            if hasattr(module, "is_causal"):
                module.is_causal = False
        self.causal = probe.is_causal(self.trunk)
        if self.causal:
            kind = self.trunk.config.model_type
            raise ModelError(f"A {kind} model cannot attend both ways. Leave model.bidirectional unset.")

    @property
    def _deterministic(self) -> bool:
        return not (self.trunk.network.training and self._random_in_training)

    @property
    def _shares_prefixes(self) -> bool:
        return self.causal and self.verdict.path == "packed" and self._deterministic

    @cached_property
    def _can_stop_early(self) -> bool:
        return not self.world.fsdp and probe.can_stop_early(self.trunk)  # FSDP must see each pass to its end.
