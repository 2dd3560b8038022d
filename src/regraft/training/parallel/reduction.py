"""DDP's overlap: a backbone's gradients are averaged in buckets while its last backward pass is still running.

torch's DDP needs one backward pass for each forward pass, and as many on every rank. Replays break both rules.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from regraft.engine.engine import Engine
from regraft.engine.parallel.world import BUCKET_SIZE, World, make_buckets
from regraft.engine.replay import autograd_nodes, is_replay


class Reducer:
    """Every process sends the same buckets in the same order, whatever it computed, and even if it fails.

    A gradient leaves its weight when it is sent. Whatever arrives there later is averaged at the end, and added.
    """

    def __init__(self, weights: Sequence[Tensor], world: World) -> None:
        self.weights, self.world = weights, world
        self._averaged: dict[Tensor, Tensor] = {}

    def backward(self, loss: Tensor, finished: Sequence[Engine] = ()) -> None:
        """Run the backward pass. `finished` are the engines that no later loss of this update will go through."""
        overlaps = self.world.size > 1 and not self.world.sharded  # FSDP reduces its layers by itself.
        if overlaps and (buckets := make_buckets(list(_in_backward_order(finished, set(self.weights))))):
            self._backward_overlapped(loss, buckets)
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

    def _backward_overlapped(self, loss: Tensor, buckets: list[list[Tensor]]) -> None:
        pending_replays, filler = {node for node in autograd_nodes(loss) if is_replay(node)}, self._filler
        ready: set[Tensor] = set()
        sent: list[tuple[Tensor, list[bool], list[Any]]] = []

        def send_next_bucket() -> None:
            bucket = buckets[len(sent)]
            gradients = [(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in bucket]
            flat = torch.cat(gradients) if len(gradients) > 1 else gradients[0]
            used = [weight.grad is not None for weight in bucket]
            chunks = flat.div_(self.world.size).split(BUCKET_SIZE)
            sent.append((flat, used, [distributed.all_reduce(chunk, async_op=True) for chunk in chunks]))
            for weight in bucket:
                weight.grad = None

        def on_gradient(weight: Tensor) -> None:
            if not pending_replays:  # A replay that has not begun will still add to this gradient.
                ready.add(weight)
                while len(sent) < len(buckets) and ready.issuperset(buckets[len(sent)]):
                    send_next_bucket()

        self.world.all_gather(None)  # From here on no rank may abort before it has sent every bucket.
        try:
            with ExitStack() as hooks:
                for node in pending_replays:
                    hooks.enter_context(node.register_prehook(lambda _, node=node: pending_replays.discard(node)))
                for weight in (weight for bucket in buckets for weight in bucket):
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(on_gradient))
                if loss.requires_grad:
                    loss.backward()
            while len(sent) < len(buckets):
                send_next_bucket()
        finally:
            for bucket in buckets[len(sent) :]:
                count = sum(weight.numel() for weight in bucket)
                for start in range(0, count, BUCKET_SIZE):
                    distributed.all_reduce(filler[: count - start])
            for work in (work for _, _, works in sent for work in works):
                work.wait()
        used_by_bucket = zip(*self.world.all_gather([used for _, used, _ in sent]), strict=True)
        for bucket, (flat, _, _), used in zip(buckets, sent, used_by_bucket, strict=True):
            gradients = flat.split([weight.numel() for weight in bucket])
            for weight, gradient, *used_by_rank in zip(bucket, gradients, *used, strict=True):
                if any(used_by_rank):  # A weight that no process used keeps no gradient.
                    earlier, gradient = self._averaged.get(weight), gradient.view(weight.shape)
                    self._averaged[weight] = gradient if earlier is None else gradient.add_(earlier)

    @cached_property
    def _filler(self) -> Tensor:
        """What a rank sends in place of its gradients after it has run out of memory."""
        return torch.empty(min(BUCKET_SIZE, sum(map(torch.numel, self.weights))), device=self.world.device)


def _in_backward_order(engines: Sequence[Engine], trained: Container[Tensor]) -> Iterator[Tensor]:
    named = {weight: name for engine in engines for name, weight in engine.trunk.network.named_parameters()}
    # BERT has a pooler even where nothing reads it, and waiting for its gradient would block every bucket.
    return (weight for weight, name in reversed(named.items()) if weight in trained and "pooler." not in name)
