"""Runs regraft and its peers in turn on the same work, and prints the ratios.

Each peer is installed into an environment of its own, once. DATA is a folder of the data sets in docs/benchmarks.md.
"""

import argparse
import json
import platform
import random
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any

from harness import STEPS, Work, began, peak_memory, peaks
from shares import KINDS, profiled
from switches import SWITCHES
from works import WORKS

HERE = Path(__file__).resolve().parent
# The peers that share our Python get our versions of torch and transformers too.
PEERS = {
    "sentence-transformers": ["sentence-transformers[train]==6.3.0", "onnxruntime", "onnx", "onnxscript"],
    "trl": ["trl==1.20.0", "peft"],
    "trl-ppo": ["trl==1.9.2", "peft"],  # The last with PPO.
    "llama.cpp": ["gguf", "huggingface-hub", "safetensors"],  # These write its model.
    "ludwig": ["ludwig==0.17.10"],
}


def python_of(peer: str, arguments: argparse.Namespace) -> str:
    if arguments.peer_python:
        return str(arguments.peer_python)
    folder = arguments.environments / peer
    python = folder / "bin/python"
    if not (folder / "ready").exists():
        subprocess.run([arguments.python312 if peer == "ludwig" else sys.executable, "-m", "venv", folder], check=True)
        pins = [
            line for line in (HERE.parent / "constraints.txt").read_text().splitlines() if not line.startswith("trl=")
        ]
        (folder / "pins.txt").write_text("" if peer == "ludwig" else "\n".join(pins))
        install = ["-m", "pip", "install", "--quiet", "--constraint", folder / "pins.txt", "torch"]
        subprocess.run([python, *install, *PEERS[peer]], check=True)
        (folder / "ready").touch()
    return str(python)


def ceiling() -> float:
    """Floating-point operations a second, in the best of several large matmuls by MKL and by oneDNN."""
    import torch

    matrix, times = torch.randn(3072, 3072), []
    for multiply in 6 * [torch.mm, lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")]:
        started = time.perf_counter()
        multiply(matrix, matrix)
        times.append(time.perf_counter() - started)
    return 2 * 3072**3 / min(times)


def bandwidth() -> float:
    """Bytes a second, in the best of several sums over a gigabyte."""
    import torch

    return 1e9 / min(timeit.repeat(torch.ones(250_000_000).sum, number=1, repeat=8))


def run_side(name: str, side: str, python: str, steps: int, arguments: argparse.Namespace) -> dict[str, Any]:
    options, started = ["--side", side, "--scratch", arguments.scratch, "--steps", str(steps)], time.time()
    done = subprocess.run([python, __file__, arguments.data, name, *options], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name}, {side} failed:\n{done.stderr[-3000:]}")
    result = dict(json.loads((arguments.scratch / "result.json").read_text()))
    if seconds := result.get("seconds"):
        needed, unit = (result["bytes_read"], "GB/s") if result["bytes_read"] else (result["flops"], "GFLOP/s")
        top = bandwidth() if result["bytes_read"] else ceiling()
        share = f"{needed / sum(seconds) / top:.0%} of " if needed else ""
        start = "".join(f"; step 1 began at {moment - started:.1f} s" for moment in result["began"][:1])
        spent = f"{fmean(seconds):.3g} s over {len(seconds)} steps, {result['peak'] / 1e9:.2f} GB"
        print(f"  {side}: {spent}; {share}a ceiling of {top / 1e9:.0f} {unit}{start}", flush=True)
    return result


def ratio(slower: list[float], faster: list[float]) -> str:
    """Over the steps that both took, with a paired bootstrap's 95% interval."""
    pairs, draws = list(zip(slower, faster, strict=False)), random.Random(0)

    def ratio_of_sums(sample: list[tuple[float, float]]) -> float:
        return sum(a for a, _ in sample) / sum(b for _, b in sample)

    if len(pairs) == 1:
        return f"{ratio_of_sums(pairs):.2f}x (once)"
    cuts = quantiles([ratio_of_sums(draws.choices(pairs, k=len(pairs))) for _ in range(2000)], n=40)
    return f"{ratio_of_sums(pairs):.2f}x ({cuts[0]:.2f} to {cuts[-1]:.2f} over {len(pairs)} steps)"


def compare(name: str, work: Work, arguments: argparse.Namespace) -> bool:
    """Our side takes every step that any peer had time for."""
    python, steps = python_of(work.peer, arguments), arguments.steps
    peers = {side: run_side(name, side, python, steps, arguments) for side in list(work.peers)[: arguments.peers]}
    ours = run_side(
        name, "regraft", sys.executable, max(len(result["seconds"]) for result in peers.values()), arguments
    )
    for side, theirs in peers.items():
        memory = f", in {ours['peak'] / theirs['peak']:.0%} of its memory" if work.compares_memory else ""
        print(f"  Beside {side}: {ratio(theirs['seconds'], ours['seconds'])} as fast{memory}")
    if work.check:
        ours = run_side(name, "our check", sys.executable, 1, arguments)
        peers = {"": run_side(name, "their check", python, 1, arguments)}
    gap = max(
        work.gap(*pair) for result in peers.values() for pair in zip(ours["values"], result["values"], strict=True)
    )
    shown = " and ".join(str([round(v, 5) for v in result["values"][:2]]) for result in (ours, *peers.values()))
    print(f"  {work.compared}: {shown}, {'off' if gap <= work.tolerance else 'DISAGREEING'} by {gap:.1e}", flush=True)
    return gap <= work.tolerance


def ablate(name: str, work: Work, arguments: argparse.Namespace) -> bool:
    ours = run_side(name, "regraft", sys.executable, arguments.steps, arguments)
    for switch in arguments.without or SWITCHES:
        slower = run_side(name, f"without {switch}", sys.executable, arguments.steps, arguments)
        memory = f"{slower['peak'] / ours['peak']:.0%} of the memory"
        print(f"    {ratio(slower['seconds'], ours['seconds'])} the time, {memory}", flush=True)
    return True


def profile(name: str, work: Work, arguments: argparse.Namespace) -> bool:
    spent = run_side(name, "profiled", sys.executable, arguments.steps, arguments)["spent"]
    print("    " + ", ".join(f"{kind} {spent.get(kind, 0) / sum(spent.values()):.0%}" for kind in KINDS), flush=True)
    return True


def be_side(arguments: argparse.Namespace) -> None:
    work, name = WORKS[arguments.works[0]], arguments.side
    checks = dict(zip(("our check", "their check"), work.check or (), strict=False))
    if name.startswith("without "):
        SWITCHES[name.removeprefix("without ")]()
    side = {"prepare": work.prepare, **work.peers, **checks}.get(name) or work.ours
    with profiled(arguments.steps) if name == "profiled" else nullcontext() as spent:
        result = side(arguments.data, arguments.scratch, arguments.steps)
    report = {**(result._asdict() if result else {}), "peak": max(peaks, default=peak_memory()), "began": began}
    (arguments.scratch / "result.json").write_text(json.dumps(report | {"spent": spent}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("works", nargs="*", help=f"of {', '.join(WORKS)}; default: all")
    parser.add_argument("--steps", type=int, default=STEPS, help="the most that are timed")
    parser.add_argument("--peers", type=int, help="how many of the peer's settings; default: all")
    parser.add_argument("--without", nargs="*", choices=list(SWITCHES), help="no peers: ours with each switched off")
    parser.add_argument("--profile", action="store_true", help="no peers: where our time goes")
    parser.add_argument("--environments", type=Path, default=HERE / ".peers")
    parser.add_argument("--peer-python", help="an interpreter that has the peer already, so that none is installed")
    parser.add_argument("--models", type=Path, help="a folder that keeps the random models for the next run")
    parser.add_argument("--python312", default="python3.12", help="for Ludwig")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        return be_side(arguments)
    print(platform.platform(), platform.python_version())
    measure, agreements = profile if arguments.profile else compare if arguments.without is None else ablate, []
    with tempfile.TemporaryDirectory() as temporary:
        models = (arguments.models or Path(temporary)).resolve()
        models.mkdir(parents=True, exist_ok=True)
        for name in arguments.works or WORKS:
            print(f"\n{name}: {WORKS[name].title}", flush=True)
            with tempfile.TemporaryDirectory(dir=models) as scratch:
                arguments.scratch = Path(scratch)
                if WORKS[name].prepare:
                    run_side(name, "prepare", sys.executable, 0, arguments)
                agreements.append(measure(name, WORKS[name], arguments))
    sys.exit(0 if all(agreements) else "Some results disagree, so those ratios mean nothing.")


if __name__ == "__main__":
    main()
