import copy
import pickle

import pytest
import torch
from torch import nn

from regraft.engine.patching import replace_layer, with_mixin

INPUTS = torch.tensor([-1.0, 2.0])


class Negated(nn.ReLU):
    def forward(self, input):
        return -input


@pytest.mark.parametrize("replacement", [Negated(), Negated, torch.neg], ids=["module", "class", "function"])
def test_a_replacement_lasts_for_a_with_block_or_for_good_and_survives_copying(replacement):
    network = nn.Sequential(nn.Sequential(layer := nn.ReLU()))
    with replace_layer(network, replacement, "0.0"):
        assert network(INPUTS).tolist() == [1, -2]
    assert network[0][0] is layer and type(layer) is nn.ReLU and "forward" not in vars(layer)
    replace_layer(network, replacement, "0.0")
    for version in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert version(INPUTS).tolist() == [1, -2]


def test_a_temporary_forward_gives_way_to_the_one_before_it():
    layer = nn.ReLU()
    replace_layer(layer, torch.neg)
    with replace_layer(layer, torch.abs):
        assert layer(INPUTS).tolist() == [1, 2]
    assert layer(INPUTS).tolist() == [1, -2]


def test_a_mixin_keeps_the_class_name_and_a_copy_uses_its_own_weights():
    class Doubled(nn.Module):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    layer = nn.Linear(2, 1, bias=False)
    nn.init.ones_(layer.weight)
    replace_layer(layer, with_mixin(Doubled, nn.Linear))
    nn.init.zeros_((zeroed := copy.deepcopy(layer)).weight)
    assert (type(layer).__name__, layer(INPUTS).item(), zeroed(INPUTS).item()) == ("Linear", 2, 0)
