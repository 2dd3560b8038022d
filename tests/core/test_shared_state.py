"""Which of users' code must stay in the trainer's process."""

from functools import partial
from pathlib import Path

import pytest

from regraft.core.shared_state import find_shared_state
from regraft.core.user_code import load

HEADER = "import collections, enum, functools, itertools, logging, pydantic, random, re, sqlite3, threading\n"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("LOG = []\ndef tool(): LOG.append(1)", "LOG"),
        ("COUNTS = {'calls': 0}\ndef count(): COUNTS['calls'] += 1\ndef tool(): count()", "COUNTS"),
        ("calls = 0\ndef tool():\n global calls\n calls += 1", "calls"),
        ("def make(n=0):\n def tool():\n  nonlocal n\n  n += 1\n return tool\ntool = make()", "n"),
        ("@functools.cache\ndef model(): ...\ndef tool(): model()", "model"),
        ("DB = sqlite3.connect(':memory:')\ndef tool(): DB.execute('')", "DB"),
        ("LOCK = threading.Lock()\ndef tool(): LOCK.acquire()", "LOCK"),
        ("class tool:\n made = collections.deque()", "made"),
        ("MADE = set()\nclass Base:\n def __init__(self): MADE.add(1)\nclass tool(Base): ...", "MADE"),
        ("class Store:\n def __init__(self): self.notes = {}\n def put(self): ...\ntool = Store().put", "notes"),
        ("RNG = random.Random(0)\nclass tool:\n def reset(self): RNG.random()", "RNG"),
        ("IDS = itertools.count()\nclass tool:\n def reset(self): next(IDS)", "IDS"),
        (
            "POOL = [1, 2]\nclass tool:\n def __init__(self): self.left = POOL\n def reset(self): self.left.pop()",
            "POOL",
        ),
        ("class tool:\n n = 0\n def reset(self): tool.n += 1", "tool"),
        ("class tool:\n n = 0\n def reset(self): type(self).n += 1", "n"),
        ("STOCK = {'egg': 9}\ndef tool(): STOCK['egg'] -= 1", "STOCK"),
        (
            "class T:\n def __init__(self): self.i = 1\n def go(self): self.i += 1\nt = T()\ndef tool(): t.go()",
            "i",
        ),
        ("class tool:\n n = 0\n def reset(self): self.n += 1", None),
        ("WORDS = ['a']\nclass tool:\n def reset(self): self.said = [random.choice(WORDS)]; self.said.append(1)", None),
        ("PRICES = {'egg': 1}\nLOG = logging.getLogger()\ndef tool(): LOG.info(re.sub('', '', PRICES['egg']))", None),
        ("class Form(pydantic.BaseModel): ...\nclass Unit(enum.Enum): A = 1\ndef tool(): Form(), Unit.A", None),
        ("OTHER = []\nclass tool:\n def reset(self): self.said = []", None),
    ],
)
def test_state_is_found_where_code_keeps_it(code, name):
    Path("mine.py").write_text(HEADER + code)
    assert find_shared_state([load("mine.py:tool")]) == find_shared_state([partial(load("mine.py:tool"))]) == name
