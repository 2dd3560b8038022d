"""An update that is killed, or finds the disk full, leaves the last whole index."""

import multiprocessing
import random
import resource
import signal
import threading
import time
from unittest import mock

import pytest

import regraft
from regraft.retrieval.index import update
from regraft.training.parallel.local import PRELOADED

from index_updates import contents, corpus, run_updates


@pytest.mark.thorough
@pytest.mark.parametrize("is_exact", [True, False])
def test_kills_at_random_moments_lose_nothing_and_a_reader_goes_on(backbone, is_exact):
    multiprocessing.set_forkserver_preload(PRELOADED)
    context, rng, model = multiprocessing.get_context("forkserver"), random.Random(0), backbone("bert")
    whole = [{row["id"]: row["text"] for row in corpus(version)} for version in range(4)]
    reader = regraft.index(model, corpus(0), "index", language="none")
    for _ in range(15):
        process = context.Process(
            target=run_updates, args=(model, [0, 1, 2, 3] * 99, is_exact, started := context.Event())
        )
        process.start()
        assert started.wait(120)
        threading.Timer(rng.uniform(0.2, 1.5), process.kill).start()
        while process.is_alive():
            assert contents(reader) in whole
            time.sleep(0.02)
        assert process.exitcode == -signal.SIGKILL
        assert contents(regraft.load("index")) in whole
    regraft.index(model, corpus(3), "index", language="none")
    assert contents(reader) == whole[3]


def test_a_first_build_that_is_stopped_goes_on_and_a_failed_write_changes_nothing(backbone, monkeypatch, caplog):
    caplog.set_level("INFO", "regraft")
    monkeypatch.setattr(update, "PASSAGES_AT_ONCE", 200)
    model, add = regraft.load(backbone("bert"), task="embed"), update._Writer.add

    def add_and_stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(update._Writer, "add", add_and_stop), pytest.raises(KeyboardInterrupt):
        regraft.index(model, corpus(0), "index", language="none")
    before = contents(regraft.index(model, corpus(0), "index", language="none"))
    assert "300 passages: 100 added" in caplog.text
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def add_to_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            add(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    monkeypatch.setattr(update._Writer, "add", add_to_full_disk)
    with pytest.raises(regraft.RunError, match="answers as it did before: File too large"):
        regraft.index(model, corpus(1), "index", language="none")
    assert contents(regraft.load("index")) == before
