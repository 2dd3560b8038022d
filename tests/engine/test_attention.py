import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import masking_utils

from regraft.core.tokens import Tokens
from regraft.engine import attention, fast_paths
from regraft.engine.layout import pack

# Three token values, so that prefixes are often shared.
sequence = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(lambda ids: Tokens(tuple(ids)))
batch = st.lists(sequence, min_size=1, max_size=8)


RULES = {
    "causal": masking_utils.causal_mask_function,
    "causal window": masking_utils.sliding_window_causal_mask_function(3),
    "open": masking_utils.bidirectional_mask_function,
    "open window": masking_utils.sliding_window_bidirectional_mask_function(2),
}


def plain_attention(query, key, value, allowed):
    query, key, value = (part.transpose(0, 1) for part in (query, key, value))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return sdpa(query, key, value, allowed, scale=0.5, enable_gqa=True).transpose(0, 1)


def kernel_as_documented(query, key, value, query_bounds, key_bounds, longest_query, longest_key, **options):
    """What `varlen_attn` computes, which only a GPU can run: windows are aligned with each span's last key."""
    back, ahead = (np.inf if reach < 0 else reach for reach in options["window_size"])
    assert (longest_query, longest_key) == (query_bounds.diff().max(), key_bounds.diff().max())
    results = []
    for q, k, v in zip(
        query.split(query_bounds.diff().tolist()),
        *(t.split(key_bounds.diff().tolist()) for t in (key, value)),
        strict=True,
    ):
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        results.append(plain_attention(q, k, v, (distance <= back) & (-distance <= ahead)))
    return torch.cat(results)


@given(batch, st.sampled_from(sorted(RULES)), st.booleans())
def test_attention_over_a_row_equals_attention_over_each_sequence(sequences, rule, ragged):
    row = pack(sequences, prefix_tree=rule.startswith("causal"))
    mask = attention.PackedMask(attention.PackedRow(row, torch.device("cpu")), RULES[rule], False, False)
    torch.manual_seed(0)
    query, key, value = (torch.randn(len(row.ids), heads, 8) for heads in (4, 2, 2))
    options = attention.AttentionOptions(0.5, 0.0, None, False)
    with patch("torch.nn.attention.varlen.varlen_attn", kernel_as_documented):
        found = (attention.ragged_attention if ragged else attention.grouped_attention)(
            query, key, value, mask, options
        )
    for path in row.paths:
        positions = torch.arange(len(path))
        allowed = RULES[rule](0, 0, positions[:, None], positions[None]).expand(len(path), len(path))
        torch.testing.assert_close(found[path], plain_attention(query[path], key[path], value[path], allowed))


def without_a_window(*given, **options):
    return kernel_as_documented(*given, **options | {"window_size": (-1, -1)})


@pytest.mark.parametrize(
    ("kernel", "plain", "used"),
    [
        (kernel_as_documented, "0", True),
        (kernel_as_documented, "1", False),
        (None, "0", False),
        (lambda query, key, value: query, "0", False),
        (without_a_window, "0", False),
    ],
)
def test_the_variable_length_kernel_is_used_only_if_it_works(monkeypatch, kernel, plain, used):
    class OnGpu(torch.Tensor):
        is_cuda = True

    calls, ragged = [], attention.ragged_attention
    monkeypatch.setenv("REGRAFT_PLAIN", plain)
    monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", kernel and SimpleNamespace(varlen_attn=kernel))
    monkeypatch.setattr(fast_paths, "_passes", fast_paths._passes.__wrapped__)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(attention, "ragged_attention", lambda *given: calls.append(1) or ragged(*given))
    row = attention.PackedRow(pack([Tokens((1, 2, 3)), Tokens((1, 4))], True), torch.device("cpu"))
    rest = attention.PackedMask(row, RULES["causal"], False, False), attention.AttentionOptions(0.5, 0.0, None, False)
    parts = torch.randn(3, 4, 2, 8, generator=torch.manual_seed(0)).half()
    found = row.attend(*parts.as_subclass(OnGpu), *rest)
    expected = attention.grouped_attention(*parts.float(), *rest)
    torch.testing.assert_close(found.as_subclass(torch.Tensor).float(), expected, atol=2e-3, rtol=0)  # fp16's rounding.
    assert bool(calls) == used
