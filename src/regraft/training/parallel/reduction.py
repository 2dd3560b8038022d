"""DDP's overlap: a backbone's gradients are averaged in buckets while its last backward pass is still running.

torch's own wrapper wants one backward pass for each forward, and as many in every process. Replays are neither.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from regraft.engine.engine import Engine
from regraft.engine.parallel.world import NUMBERS_IN_A_BUCKET, World, make_buckets
from regraft.engine.replay import autograd_nodes, is_replay


class Reducer:
    """Every process sends the same buckets in the same order, whatever it computed, and even if it fails.

    A gradient leaves its weight when it is sent. Whatever arrives there later is averaged at the end, and added.
    """

    def __init__(self, weights: Sequence[Tensor], world: World) -> None:
        self.weights, self.world = weights, world
        self._averaged: dict[Tensor, Tensor] = {}

    def backward(self, loss: Tensor, finished: Sequence[Engine] = ()) -> None:
        """`finished` are the engines that no later loss of this update will go through."""
        overlaps = self.world.size > 1 and not self.world.sharded  # FSDP reduces its layers by itself.
        if overlaps and (buckets := make_buckets(list(_in_backward_order(finished, set(self.weights))))):
            self._overlapped(loss, buckets)
        elif loss.requires_grad:
            loss.backward()

    def finish(self) -> None:
        """Leave each weight's gradient on it, averaged over the processes."""
        self.world.average_gradients(self.weights)
        for weight, gradient in self._averaged.items():
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)
        self.clear()

    def clear(self) -> None:
        self._averaged = {}

    def _overlapped(self, loss: Tensor, buckets: list[list[Tensor]]) -> None:
        replays, spare = {node for node in autograd_nodes(loss) if is_replay(node)}, self._spare
        arrived: set[Tensor] = set()
        sent: list[tuple[Tensor, list[bool], list[Any]]] = []

        def send() -> None:
            bucket = buckets[len(sent)]
            parts = [(torch.zeros_like(own) if own.grad is None else own.grad).flatten() for own in bucket]
            flat, used = torch.cat(parts) if parts[1:] else parts[0], [own.grad is not None for own in bucket]
            pieces = flat.div_(self.world.size).split(NUMBERS_IN_A_BUCKET)
            sent.append((flat, used, [distributed.all_reduce(piece, async_op=True) for piece in pieces]))
            for weight in bucket:
                weight.grad = None

        def arrive(weight: Tensor) -> None:
            if not replays:  # Each one that has not begun will add to this gradient.
                arrived.add(weight)
                while len(sent) < len(buckets) and arrived.issuperset(buckets[len(sent)]):
                    send()

        self.world.all_gather(None)  # From here on no process can give up before it has sent them all.
        try:
            with ExitStack() as hooks:
                for node in replays:
                    hooks.enter_context(node.register_prehook(lambda _, node=node: replays.discard(node)))
                for weight in (weight for bucket in buckets for weight in bucket):
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(arrive))
                if loss.requires_grad:
                    loss.backward()
            while len(sent) < len(buckets):
                send()
        finally:
            for bucket in buckets[len(sent) :]:
                count = sum(weight.numel() for weight in bucket)
                for start in range(0, count, NUMBERS_IN_A_BUCKET):
                    distributed.all_reduce(spare[: count - start])
            for work in (work for _, _, works in sent for work in works):
                work.wait()
        users = zip(*self.world.all_gather([used for _, used, _ in sent]), strict=True)
        for bucket, (flat, _, _), used in zip(buckets, sent, users, strict=True):
            gradients = flat.split([weight.numel() for weight in bucket])
            for weight, gradient, *own in zip(bucket, gradients, *used, strict=True):
                if any(own):  # A weight that no process used keeps no gradient.
                    earlier, gradient = self._averaged.get(weight), gradient.view(weight.shape)
                    self._averaged[weight] = gradient if earlier is None else gradient.add_(earlier)

    @cached_property
    def _spare(self) -> Tensor:
        """What a process that has run out of memory sends."""
        return torch.empty(min(NUMBERS_IN_A_BUCKET, sum(own.numel() for own in self.weights)), device=self.world.device)


def _in_backward_order(engines: Sequence[Engine], trained: Container[Tensor]) -> Iterator[Tensor]:
    named = {weight: name for engine in engines for name, weight in engine.trunk.network.named_parameters()}
    # BERT has a pooler even where nothing reads it, and it would hold all the others up.
    return (weight for weight, name in reversed(named.items()) if weight in trained and "pooler." not in name)
