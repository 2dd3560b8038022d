from functools import partial

import onnxruntime
import pytest
import torch
from transformers import AutoTokenizer

import regraft
from regraft.core.tokens import Tokens
from regraft.engine.engine import Hidden
from regraft.models.pooling import POOLINGS, pool, pool_padded

import tiny
from runs import close, train

TEXTS = ["cat", "the dog is in the barn . " * 3, "where is the owl"]


@pytest.mark.parametrize(
    ("task", "kind", "rows", "settings"),
    [
        ("embed", "bert", tiny.triplets(8), {}),
        ("rerank", "bert", tiny.triplets(8), {}),
        ("reward", "mistral", tiny.preferences(8), {"adapter__rank": 2}),
    ],
)
@pytest.mark.thinned(3)
def test_onnx_runtime_gives_our_outputs_from_the_saved_tokenizer(backbone, task, kind, rows, settings):
    model, _ = train(backbone(kind), rows, task=task, **settings)
    regraft.export("run", "onnx", format="onnx")
    session = onnxruntime.InferenceSession("onnx/model.onnx")
    tokenize = partial(AutoTokenizer.from_pretrained("onnx"), padding=True, return_tensors="np")
    inputs = tokenize(TEXTS[::-1], TEXTS) if task == "rerank" else tokenize(TEXTS)
    items = list(zip(TEXTS[::-1], TEXTS, strict=True)) if task == "rerank" else TEXTS
    close(session.run(None, dict(inputs))[0], model.embed(items) if task == "embed" else model.score(items))


@pytest.mark.parametrize("name", [*POOLINGS, "max+last"])
def test_pooling_a_padded_batch_equals_pooling_a_row(name):
    states = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    sequences = [Tokens((0,) * 5, start=2), Tokens((0,) * 3)]
    hidden = Hidden(states.view(10, 1, 4), sequences, [torch.arange(5).numpy(), torch.arange(5, 8).numpy()])
    close(pool_padded(states, torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]), name), pool(hidden, name)[:, 0])
