"""torchrun across two hosts, and Ray. Each runs in network namespaces of its own, which reach nothing else."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import regraft

import tiny
from recipes import assignments, recipe
from runs import COMMAND, assert_same_curve

# Its own process ids too, so that nothing that it starts outlives it.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]
# torch asks for the names of its peers' addresses.
NO_DNS = "echo 'hosts: files' > names.conf; mount --bind names.conf /etc/nsswitch.conf"


def isolated(script, **environment):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "ip link set lo up"], capture_output=True).returncode:
        pytest.skip("this needs Linux namespaces, unshare and ip")
    done = subprocess.run(
        [*ISOLATED, f"ip link set lo up\n{NO_DNS}\n{script}"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def assert_same_steps(settings):
    regraft.train(output="alone", **settings)
    assert_same_curve(tiny.read_metrics(Path("run"))[0], tiny.read_metrics(Path("alone"))[0])


@pytest.mark.thorough
def test_torchrun_across_two_hosts(backbone):
    settings = recipe("embed", backbone)
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --master-addr 10.77.0.1 --master-port 29500"
    train = shlex.join(["-m", "regraft", "train", *assignments(settings), "output=run", "parallel.strategy=fsdp"])
    script = f"""
        unshare --net sleep 400 & other=$!
        while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
        there="nsenter --net --target $other"
        ip link add wire type veth peer name wire netns $other
        ip address add 10.77.0.1/24 dev wire; ip link set wire up
        $there sh -c "ip address add 10.77.0.2/24 dev wire; ip link set wire up; ip link set lo up"
        $there {torchrun} --node-rank 1 {train} & second=$!
        {torchrun} --node-rank 0 {train}
        wait $second
    """
    assert json.loads(isolated(script, GLOO_SOCKET_IFNAME="wire").stdout)["steps"] == 4
    assert_same_steps(settings)


DIES_ONCE = """
import os, pathlib

calls = []

def last(completion_ids):
    calls.append(1)
    if len(calls) == 4 and "RANK" in os.environ and not pathlib.Path("died").exists():
        pathlib.Path("died").touch()
        os.kill(os.getpid(), 9)
    return [ids[-1] / 100 for ids in completion_ids]
"""


@pytest.mark.thorough
def test_ray_goes_on_from_the_last_checkpoint_when_a_worker_dies(backbone, tmp_path_factory):
    settings = recipe("ppo", backbone) | {"train.save_every": 1, "train.eval_every": 4}
    Path("reward.py").write_text(DIES_ONCE)
    # The launcher sets these itself for an instance that it starts. A test does not rely on that.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ADDRESS": "",
    }
    words = *assignments(settings), "output=run", "parallel.launcher=ray", "parallel.workers=2", "--overwrite"
    done = isolated(shlex.join([*COMMAND, "train", *words]), **quiet)
    assert Path("died").exists() and "Resuming run after step 2" in done.stderr
    assert "State API" not in done.stderr
    assert json.loads(done.stdout)["steps"] == 4
    assert_same_steps(settings)
