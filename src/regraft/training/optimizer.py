"""The optimizer, with its schedule, clipping and fp16 loss scaling. It never applies a gradient that is not finite."""

import math
from collections import defaultdict
from collections.abc import Container, Set
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regraft.core.errors import RunError, SettingsError, require_extra
from regraft.engine.parallel.world import World, is_sharded, local_shard, shard_like, wrap_shard
from regraft.training.objective import LastPart, Update
from regraft.training.parallel.reduction import Reducer
from regraft.training.settings import TrainSettings

# fp16 gradients are scaled up so as not to vanish. The scale halves on overflow, and doubles after a calm.
FIRST_SCALE, CALM_UPDATES = 1024.0, 1000
MOMENTS = ("exp_avg", "exp_avg_sq")


def lr_factor(settings: TrainSettings, step: int, steps: int) -> float:
    """The share of the peak learning rate at `step`, counted from 1. No step is wasted on a rate of zero."""
    warmup = math.ceil(round(settings.warmup * steps, 6)) if settings.warmup < 1 else int(settings.warmup)
    if step <= warmup:
        return step / warmup
    done = (step - warmup - 1) / (steps - warmup)
    left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[settings.schedule]
    return left + (1 - left) * settings.min_learning_rate / (settings.learning_rate or 1)


def check_optimizer(settings: TrainSettings, world: World) -> None:
    if settings.optimizer != "adamw" and world.sharded:
        raise SettingsError(
            f"train.optimizer={settings.optimizer} works on whole matrices, "
            "so it runs only with parallel.strategy=ddp and parallel.tensor=1."
        )
    if settings.min_learning_rate and settings.schedule == "constant":
        raise SettingsError("train.min_learning_rate has no effect with train.schedule=constant.")
    if settings.min_learning_rate > (settings.learning_rate or 0):
        raise SettingsError(f"train.min_learning_rate is above train.learning_rate, {settings.learning_rate}.")


class ParameterGroup(NamedTuple):
    parameters: dict[str, nn.Parameter]  # By names that are the same in every process and after a restart.
    learning_rate: float


class Outcome(NamedTuple):
    applied: bool
    norm: float  # Before clipping.


class Optimizer:
    def __init__(
        self, groups: list[ParameterGroup], settings: TrainSettings, world: World, embeddings: Container[Tensor] = ()
    ) -> None:
        """`embeddings` stay with AdamW: their rare rows are unstable in 8 bits, and Muon is not made for them."""
        check_optimizer(settings, world)
        self.groups, self.settings, self.world = groups, settings, world
        self.parameters = {name: weight for group in groups for name, weight in group.parameters.items()}
        self.scale, self.calm = FIRST_SCALE if settings.precision == "fp16" else 1.0, 0
        self._reducer = Reducer(list(self.parameters.values()), world)
        # The embeddings that FSDP leaves whole are large. So each process updates some of their rows for all (ZeRO-1).
        tables = {name: own for name, own in self.parameters.items() if own in embeddings and own.ndim > 1}
        self._by_rows = {name: own for name, own in tables.items() if world.fsdp and not is_sharded(own)}
        self._layouts = {**self.parameters, **{name: world.split_by_rows(own) for name, own in self._by_rows.items()}}
        # AdamW works number by number, so it is given each process's own part of a weight, as a plain tensor.
        self._parts = {name: local_shard(weight.detach()) for name, weight in self.parameters.items()}
        self._parts |= {name: world.own_rows(own) for name, own in self._by_rows.items()}
        self._owners: dict[str, torch.optim.Optimizer] = {}
        matrices = {
            name
            for name, weight in self.parameters.items()
            if weight.ndim > 1 and min(weight.shape) > 1 and weight not in embeddings
            if settings.optimizer == "adamw8bit" or (settings.optimizer == "muon" and weight.ndim == 2)
        }
        self._add(settings.optimizer, matrices)
        self._add("adamw", self.parameters.keys() - matrices)

    def accumulate(self, update: Update) -> dict[str, float]:
        """Leave the update's gradient, over all its parts and processes, on the weights. Returns its figures."""
        self._clear()
        sums: dict[str, Tensor | float] = defaultdict(float)
        for part in update.parts():
            scaled = part["loss"] * (self.scale / (update.divisor or 1))
            self._reducer.backward(scaled, part.engines if isinstance(part, LastPart) else ())
            for name, value in part.items():
                sums[name] = sums[name] + value.detach()
        self._reducer.finish()
        return {"loss": 0.0} | {name: float(total) / (update.divisor or 1) for name, total in sums.items()}

    def apply(self, loss: float, factor: float) -> Outcome:
        """Take a step at `factor` x the peak rate, if `loss` and the gradient are finite in every process."""
        for name, weight in self.parameters.items():
            if weight.grad is not None:
                gradient = self.world.own_rows(weight.grad) if name in self._by_rows else weight.grad
                self._parts[name].grad = local_shard(gradient).contiguous()
        everyone = self.world.all_gather([loss, *map(self._squared_norm, self.groups)])
        losses, *squares = zip(*everyone, strict=True)
        norms = [math.sqrt(sum(square)) / self.scale for square in squares]
        finite = all(map(math.isfinite, [*losses, *norms]))
        if finite:
            for group, norm in zip(self.groups, norms, strict=True):
                self._unscale_and_clip(group, norm)
            for optimizer in dict.fromkeys(self._owners.values()):
                for options in optimizer.param_groups:
                    options["lr"] = options["peak"] * factor
                optimizer.step()
            self._share_rows()
        self._clear()
        if self.settings.precision == "fp16":
            self.calm = (self.calm + 1) % CALM_UPDATES if finite else 0
            self.scale *= 0.5 if not finite else 1 if self.calm else 2
        return Outcome(finite, math.hypot(*norms))

    def tensors(self) -> dict[str, Tensor]:
        """The weights and all state, by names and in shapes that do not depend on how the run is laid out."""
        tensors = {"scaling": torch.tensor([self.scale, self.calm])}
        for name, weight in self._layouts.items():
            tensors[f"weight/{name}"] = wrap_shard(weight, self._parts[name].contiguous())
            for key, value in self._owners[name].state.get(self._parts[name], {}).items():
                # bitsandbytes counts steps in an int, and its weights share their tables of levels.
                own = wrap_shard(weight, value.contiguous()) if key in MOMENTS else torch.as_tensor(value)
                tensors[f"{key}/{name}"] = own.clone() if key.startswith("qmap") else own
        return {name: tensor if is_sharded(tensor) else tensor.contiguous() for name, tensor in tensors.items()}

    def blank(self, entry: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """To read that one of `tensors` into: only this process's part, if it is split."""
        key, _, name = entry.partition("/")
        if key in ("weight", *MOMENTS) and name in self.parameters:
            part = self._parts[name]
            return wrap_shard(self._layouts[name], part.new_empty(part.shape))
        return torch.empty(shape, dtype=dtype)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.scale, self.calm = float(tensors["scaling"][0]), int(tensors["scaling"][1])
        for key, _, name in (entry.partition("/") for entry in tensors):
            if name in self.parameters:
                weight, part, stored = self._layouts[name], self._parts[name], tensors[f"{key}/{name}"]
                own = shard_like(weight, stored) if key in ("weight", *MOMENTS) else stored.to(part.device, copy=True)
                if key == "weight":
                    part.copy_(own)
                else:
                    self._owners[name].state[part][key] = int(own) if own.dtype == torch.long else own
        if missing := [name for name in self.parameters if f"weight/{name}" not in tensors]:
            raise RunError(f"The checkpoint has no weight {missing[0]}. Start afresh with --overwrite.")
        self._share_rows()

    def _add(self, kind: str, names: Set[str]) -> None:
        settings, options = self.settings, []
        for group, decays in product(self.groups, (True, False)):
            parts = [self._parts[n] for n, w in group.parameters.items() if n in names and (w.ndim > 1) == decays]
            decay = settings.weight_decay * decays
            options += [{"params": parts, "weight_decay": decay, "peak": group.learning_rate}] if parts else []
        if not options:
            return
        made: torch.optim.Optimizer
        if kind == "muon":  # Scaled so that AdamW's learning rates suit it.
            made = torch.optim.Muon(options, adjust_lr_fn="match_rms_adamw")
        elif kind == "adamw8bit":
            made = require_extra("bitsandbytes", "quantize").optim.AdamW8bit(
                options, 0, settings.betas, settings.epsilon
            )
        else:
            made = torch.optim.AdamW(options, betas=settings.betas, eps=settings.epsilon, fused=True)
        self._owners |= dict.fromkeys(names, made)

    def _share_rows(self) -> None:
        for weight in self._by_rows.values():
            self.world.share_rows(weight)

    def _clear(self) -> None:
        self._reducer.clear()
        for name, weight in self.parameters.items():
            weight.grad = self._parts[name].grad = None

    def _squared_norm(self, group: ParameterGroup) -> float:
        """This process's term of it."""
        by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for name in group.parameters:
            if (gradient := self._parts[name].grad) is not None and gradient.numel():
                by_copies[self.world.copies(self._layouts[name])].append(gradient)
        norm = partial(torch.nn.utils.get_total_norm, foreach=self.world.device.type != "mps")
        return sum(float(norm(gradients)) ** 2 / copies for copies, gradients in by_copies.items())

    def _unscale_and_clip(self, group: ParameterGroup, norm: float) -> None:
        gradients = [gradient for name in group.parameters if (gradient := self._parts[name].grad) is not None]
        limit = self.settings.max_grad_norm
        shrink = (limit / norm if 0 < limit < norm else 1.0) / self.scale
        for gradient in gradients if shrink != 1 else ():
            gradient.mul_(shrink)
