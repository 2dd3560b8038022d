"""AdamW for embedding tables, which keeps and updates moments only for the rows that have had a gradient.

Any other row's moments are zero, so AdamW would only decay it. Unlike `torch.optim.SparseAdam`, a row goes on moving
by its momentum in the steps that do not look it up. So the weights are those of the dense optimizer.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTS = ("exp_avg", "exp_avg_sq")


class EmbeddingAdamW(torch.optim.AdamW):
    """While a table's gradients are sparse, so are its moments. Dense ones, as from a checkpoint, are taken too."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None:
                    self._update(table, table.grad, group)

    def _update(self, table: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[table]
        if not state:
            state.update({key: torch.zeros_like(gradient) for key in MOMENTS}, step=torch.zeros(()))
        if not gradient.is_sparse:  # The table is the output layer too.
            state.update({key: state[key].to_dense() for key in MOMENTS})
            _adamw(table, gradient, [state[key] for key in MOMENTS], state["step"], group)
            return
        tensors = [gradient.coalesce(), *(state[key].to_sparse(1).coalesce() for key in MOMENTS)]
        rows = torch.cat([tensor.indices()[0] for tensor in tensors]).unique()
        row_gradients, *moments = (_values_at(rows, tensor) for tensor in tensors)
        weights = table.index_select(0, rows)
        _adamw(weights, row_gradients, moments, state["step"], group)
        if group["weight_decay"]:
            table.mul_(1 - group["lr"] * group["weight_decay"])
        table.index_copy_(0, rows, weights)
        for key, values in zip(MOMENTS, moments, strict=True):
            state[key] = torch.sparse_coo_tensor(
                rows[None], values, table.shape, check_invariants=False, is_coalesced=True
            )


def _values_at(rows: Tensor, sparse: Tensor) -> Tensor:
    """[rows, width]. `rows` is sorted, and includes all those of `sparse`."""
    values = sparse.values()
    if len(values) == len(rows):
        return values
    places = torch.searchsorted(rows, sparse.indices()[0])
    return values.new_zeros(len(rows), values.shape[1]).index_copy_(0, places, values)


def _adamw(weight: Tensor, gradient: Tensor, moments: list[Tensor], step: Tensor, group: dict[str, Any]) -> None:
    (beta1, beta2), (mean, square) = group["betas"], moments
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    adamw([weight], [gradient], [mean], [square], [], [step], fused=True, beta1=beta1, beta2=beta2, **settings)
