import pytest
import torch

from regraft.core.tokens import Tokens
from regraft.engine.engine import Hidden
from regraft.models.pooling import POOLINGS, pool, pool_padded

from runs import close


@pytest.mark.parametrize("name", [*POOLINGS, "max+last"])
def test_pooling_a_padded_batch_equals_pooling_a_row(name):
    states = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    sequences = [Tokens((0,) * 5, start=2), Tokens((0,) * 3)]
    hidden = Hidden(states.view(10, 1, 4), sequences, [torch.arange(5).numpy(), torch.arange(5, 8).numpy()])
    close(pool_padded(states, torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]), name), pool(hidden, name)[:, 0])
