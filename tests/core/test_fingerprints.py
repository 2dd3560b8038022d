import linecache
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from regraft.core.fingerprints import code_fingerprint, main_sources
from regraft.core.user_code import load

FUNCTION = "MARGIN = 1\ndef helper(x):\n    return x + MARGIN\ndef loss(x):\n    return 2 * helper(x)\n"


def typed_in(text, name="<stdin>"):
    namespace = {"__name__": "__main__"}
    exec(compile(text, name, "exec"), namespace)
    return namespace["loss"]


def in_a_script(text):
    path = Path(f"script{len(list(Path().glob('script*')))}.py").resolve()
    path.write_text(text)
    return runpy.run_path(str(path))["loss"]


def test_an_objects_fingerprint_follows_its_constants_and_not_its_state():
    def closure(margin):
        calls = 0

        def loss(x):
            nonlocal calls
            calls += 1
            return helper(x) + margin

        def helper(x):
            return x * margin

        return loss

    class Counting:
        def __init__(self, margin):
            self.margin, self.calls = margin, 0

        def __call__(self, x):
            self.calls += 1

    def holding(value):
        return lambda x: value

    calls = []
    for make in (
        closure,
        Counting,
        lambda margin: partial(max, margin),
        lambda margin: lambda x, m=margin: calls.append(x),
        lambda margin: holding({"margin": [margin]}),
        lambda margin: holding(SimpleNamespace(margin=margin)),
        lambda margin: holding(torch.tensor(margin)),
        lambda margin: partial(torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(margin)), torch.zeros(())),
    ):
        used = make(1)
        used(torch.zeros(()))
        assert code_fingerprint(used) == code_fingerprint(make(1)) != code_fingerprint(make(2))
    assert code_fingerprint(lambda x: x + 1) != code_fingerprint(lambda x: x - 1)


def test_a_file_counts_with_those_beside_it_that_it_imports():
    Path("loss.py").write_text("from margins_of_the_test import MARGIN\ndef loss(x): return MARGIN\n")
    fingerprints = set()
    for margin in (1, 2):
        Path("margins_of_the_test.py").write_text(f"MARGIN = {margin}\n")
        fingerprints.add(code_fingerprint("loss.py:loss"))
    assert len(fingerprints) == 2


@pytest.mark.parametrize("define", [typed_in, in_a_script])
def test_a_function_counts_with_its_helpers_and_constants_wherever_it_stands(define):
    fingerprint = code_fingerprint(define(FUNCTION))
    assert code_fingerprint(define("UNRELATED = 3\n\n" + FUNCTION)) == fingerprint
    for old, new in [("2 *", "3 *"), ("x + MARGIN", "x - MARGIN"), ("MARGIN = 1", "MARGIN = 2")]:
        assert code_fingerprint(define(FUNCTION.replace(old, new))) != fingerprint


@pytest.mark.parametrize(
    "constant",
    [
        "X = {'sin', 'a'}",
        "X = frozenset({'sin'})",
        "import re\nX = re.compile('sin')",
        "X = ['sin']",
        "from math import sin as X",
    ],
)
def test_a_set_a_pattern_or_an_alias_counts_though_the_function_fills_a_list(constant):
    text = constant + "\ndef loss(x):\n    out = []\n    out.append(X)\n    return out\n"
    first, again, changed = (code_fingerprint(in_a_script(text.replace("sin", word))) for word in ("sin", "sin", "cos"))
    assert first == again != changed


def test_a_lambda_does_not_count_with_the_rest_of_its_line():
    short, longer = (in_a_script(f"steps, loss = {steps}, lambda x: x + 1\n") for steps in (2, 4))
    assert code_fingerprint(short) == code_fingerprint(longer)


def test_a_notebooks_function_has_the_same_fingerprint_in_a_worker(monkeypatch):
    cell = "/nowhere/cell-1.py"
    monkeypatch.setitem(linecache.cache, cell, (len(FUNCTION), None, FUNCTION.splitlines(keepends=True), cell))
    loss, sources = typed_in(FUNCTION, cell), main_sources()
    fingerprint = code_fingerprint(loss)
    del linecache.cache[cell]
    assert code_fingerprint(loss) != fingerprint, "the source counts, where there is one"
    linecache.cache[cell] = sources[cell]
    assert code_fingerprint(loss) == fingerprint


def test_a_function_may_use_a_pydantic_class():
    Path("forms.py").write_text(
        "import enum, pydantic\nclass Unit(enum.Enum): A = 1\nclass Form(pydantic.BaseModel):\n unit: Unit\n"
        "def check(text): return Form.model_validate_json(text).unit is Unit.A\n"
    )
    script = (
        "import forms\nfrom regraft.core.fingerprints import code_fingerprint\nprint(code_fingerprint(forms.check))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == code_fingerprint(load("forms:check"))
