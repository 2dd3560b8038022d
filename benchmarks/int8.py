"""What model.precision=int8 gains and loses against fp32. DATA is the folder that holds stsb/ and dolly/."""

import argparse
import time
from pathlib import Path

import regraft

from harness import MINILM, SMOL

TRIALS = [(MINILM, "stsb/test.jsonl", "spearman", None), (SMOL, "dolly/test.jsonl", "loss", 12)]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    for name, file, metric, limit in TRIALS:
        results = {}
        for precision in ("fp32", "int8"):
            model = regraft.load(name, precision=precision, device="cpu")
            regraft.evaluate(model, folder / file, data={"limit": 4})
            started = time.perf_counter()
            results[precision] = (
                regraft.evaluate(model, folder / file, data={"limit": limit})[metric],
                time.perf_counter() - started,
            )
        (exact, slow), (rounded, quick) = results.values()
        print(f"{name}: {metric} {exact:.4f} in fp32 and {rounded:.4f} in int8, which is {slow / quick:.2f}x as fast")
