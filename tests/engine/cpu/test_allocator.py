"""Each test has a process of its own, since these settings hold for a whole one."""

import os
import platform
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from regraft.engine.cpu.allocator import PLAN_LIMITS

import tiny

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

START = """
import ctypes, os, sys
before, calls, libc = dict(os.environ), [], ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
sys.addaudithook(lambda event, given: event == "ctypes.dlsym" and given[1] == "mallopt" and calls.append(1))

def changed():
    return {name for name, _ in os.environ.items() ^ before.items()}

def is_kept(megabytes):
    "Whether such a block comes from the heap, and not from a mapping of its own, by the flag in its header."
    return not ctypes.c_size_t.from_address(libc.malloc(megabytes << 20) - ctypes.sizeof(ctypes.c_size_t)).value & 2

import regraft
from regraft.engine.cpu.allocator import PLAN_LIMITS, tune_for_sharding, tune_process, tuned_for_training
"""


def run(script, *words, **variables):
    theirs = (*PLAN_LIMITS, "MALLOC_", "GLIBC_TUNABLES", "TORCHINDUCTOR_", "KMP_", "REGRAFT_PLAIN")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)} | variables
    subprocess.run([sys.executable, "-c", START + script, *words], env=environment, check=True)


def test_python_functions_leave_the_process_as_it_was(backbone, tmp_path):
    script = """
folder, decoder, rows = sys.argv[1:]
model = regraft.load(folder, task="embed")
model.embed(["cat", "the dog"])
regraft.load(decoder, quantize="nf4").generate(["the"], max_new_tokens=2)
assert not changed(), changed()
regraft.evaluate(model, rows), regraft.mine(model, rows), regraft.export(model, "exported")
assert not changed() and not calls and not is_kept(200), changed()
regraft.train(task="embed", model=folder, output="run", data={"train": rows}, train={"max_steps": 1})
assert not changed() and calls and not is_kept(200), changed()
regraft.tune_process()
assert is_kept(200)
"""
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.triplets(8))
    run(script, backbone("bert"), backbone("llama", auto=AutoModelForCausalLM), rows)


def test_training_is_tuned_until_it_ends_or_fails():
    script = """
try:
    with tuned_for_training():
        assert changed() == {PLAN_LIMITS[1]} and is_kept(200)
        raise KeyError
except KeyError:
    assert not changed() and not is_kept(200) and is_kept(20)
"""
    run(script, **{PLAN_LIMITS[0]: "7"})


def test_a_tuned_process_stays_so_until_it_shards():
    run("""
tune_for_sharding()
assert not calls
tune_process()
with tuned_for_training():
    pass
assert changed() == {*PLAN_LIMITS} and is_kept(200)
tune_for_sharding()
assert not is_kept(2)
""")


def test_the_command_tunes_its_process():
    script = """
import contextlib, regraft.cli.main
with contextlib.suppress(SystemExit):
    regraft.cli.main.main()
assert changed() >= {*PLAN_LIMITS} and is_kept(200)
"""
    run(script, "--help")


@pytest.mark.parametrize(("variable", "added"), [("REGRAFT_PLAIN", 0), ("MALLOC_ARENA_MAX", 2)])
def test_the_switch_and_the_users_own_settings_leave_glibc_alone(variable, added):
    run(
        f"tune_process(); tune_for_sharding(); assert not calls and len(changed()) == {added}",
        **{variable: "1"},
    )
