from functools import partial

import onnxruntime
import pytest
from transformers import AutoTokenizer

import regraft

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
    texts = list(zip(TEXTS[::-1], TEXTS, strict=True)) if task == "rerank" else TEXTS
    close(session.run(None, dict(inputs))[0], model.embed(texts) if task == "embed" else model.score(texts))
