import os
import sys

# Tiny models gain nothing from threads, and the test processes would fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest
from hypothesis import settings

from regraft.app.cli import main
from regraft.progress import log

import tiny

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REGRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """`backbone(kind, ...)` gives the folder of a tiny random model. Tests must not change it."""
    made = {}

    def get(kind, **options):
        key = repr((kind, options))
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(kind), kind, **options)
        return made[key]

    return get


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, which spares importing torch. Gives its exit code, stdout and stderr."""
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["regraft", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
