"""AdamW with its schedule, clipping and fp16 loss scaling. It never applies a gradient that is not finite."""

import math
from collections import defaultdict
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regraft.training.objective import Update
from regraft.training.settings import TrainSettings
from regraft.world import World, local_part, part_like

# fp16 gradients are scaled up so as not to vanish. The scale halves on overflow, and doubles after a calm.
FIRST_SCALE, CALM_UPDATES = 1024.0, 1000
MOMENTS = ("exp_avg", "exp_avg_sq")


def rate_factor(settings: TrainSettings, step: int, steps: int) -> float:
    """The share of the peak learning rate at `step`, counted from 1. No step is wasted on a rate of zero."""
    warmup = math.ceil(round(settings.warmup * steps, 6)) if settings.warmup < 1 else int(settings.warmup)
    if step <= warmup:
        return step / warmup
    done = (step - warmup - 1) / (steps - warmup)
    return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[settings.schedule]


class ParameterGroup(NamedTuple):
    parameters: dict[str, nn.Parameter]  # By names that are the same in every process and after a restart.
    learning_rate: float


class Outcome(NamedTuple):
    applied: bool
    norm: float  # Before clipping.


class Optimizer:
    def __init__(self, groups: list[ParameterGroup], settings: TrainSettings, world: World) -> None:
        self.groups, self.settings, self.world = groups, settings, world
        self.parameters = {name: weight for group in groups for name, weight in group.parameters.items()}
        self.scale, self.calm = FIRST_SCALE if settings.precision == "fp16" else 1.0, 0
        # AdamW works number by number, so it is given each process's own part of a weight, as a plain tensor.
        self._parts = {name: local_part(weight.detach()) for name, weight in self.parameters.items()}
        options = []
        for group, decays in product(groups, (True, False)):
            parts = [self._parts[name] for name, weight in group.parameters.items() if (weight.ndim > 1) == decays]
            decay = settings.weight_decay * decays
            options.append({"params": parts, "weight_decay": decay, "peak": group.learning_rate})
        self._adamw = torch.optim.AdamW(options, fused=True)

    def accumulate(self, update: Update) -> dict[str, float]:
        """Leave the update's gradient, over all its parts and processes, on the weights. Returns its figures."""
        self._clear()
        sums: dict[str, Tensor | float] = defaultdict(float)
        for part in update.parts():
            if part["loss"].requires_grad:
                (part["loss"] * (self.scale / update.divisor)).backward()
            for name, value in part.items():
                sums[name] = sums[name] + value.detach()
        self.world.average_gradients(list(self.parameters.values()))
        return {"loss": 0.0} | {name: float(total) / (update.divisor or 1) for name, total in sums.items()}

    def apply(self, loss: float, factor: float) -> Outcome:
        """Take a step at `factor` x the peak rate, if `loss` and the gradient are finite in every process."""
        for name, weight in self.parameters.items():
            self._parts[name].grad = None if weight.grad is None else local_part(weight.grad).contiguous()
        everyone = self.world.all_gather([loss, *map(self._squared_norm, self.groups)])
        losses, *squares = zip(*everyone, strict=True)
        norms = [math.sqrt(sum(square)) / self.scale for square in squares]
        finite = all(map(math.isfinite, [*losses, *norms]))
        if finite:
            for group, norm in zip(self.groups, norms, strict=True):
                self._unscale_and_clip(group, norm)
            for options in self._adamw.param_groups:
                options["lr"] = options["peak"] * factor
            self._adamw.step()
        self._clear()
        if self.settings.precision == "fp16":
            self.calm = (self.calm + 1) % CALM_UPDATES if finite else 0
            self.scale *= 0.5 if not finite else 1 if self.calm else 2
        return Outcome(finite, math.hypot(*norms))

    def tensors(self) -> dict[str, Tensor]:
        """The weights and all state, whole and by name, so that they do not depend on how the run is laid out."""
        tensors = {"scaling": torch.tensor([self.scale, self.calm])}
        for name, weight in self.parameters.items():
            tensors[f"weight/{name}"] = self.world.full_tensor(weight)
            if state := self._adamw.state.get(self._parts[name]):
                tensors[f"step/{name}"] = state["step"]
                tensors |= {f"{key}/{name}": self.world.full_tensor(weight, state[key]) for key in MOMENTS}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.scale, self.calm = float(tensors["scaling"][0]), int(tensors["scaling"][1])
        for name, weight in self.parameters.items():
            part = self._parts[name].copy_(part_like(weight, tensors[f"weight/{name}"]))
            if f"step/{name}" in tensors:
                moments = {key: part_like(weight, tensors[f"{key}/{name}"]) for key in MOMENTS}
                self._adamw.state[part] = {"step": tensors[f"step/{name}"].to(part.device, copy=True), **moments}

    def _clear(self) -> None:
        for name, weight in self.parameters.items():
            weight.grad = self._parts[name].grad = None

    def _squared_norm(self, group: ParameterGroup) -> float:
        """This process's term of it."""
        by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for name, weight in group.parameters.items():
            if (gradient := self._parts[name].grad) is not None and gradient.numel():
                by_copies[self.world.copies(weight)].append(gradient)
        norm = partial(torch.nn.utils.get_total_norm, foreach=self.world.device.type != "mps")
        return sum(float(norm(gradients)) ** 2 / copies for copies, gradients in by_copies.items())

    def _unscale_and_clip(self, group: ParameterGroup, norm: float) -> None:
        gradients = [gradient for name in group.parameters if (gradient := self._parts[name].grad) is not None]
        limit = self.settings.max_grad_norm
        shrink = (limit / norm if 0 < limit < norm else 1.0) / self.scale
        if gradients and shrink != 1:
            torch._foreach_mul_(gradients, shrink)
