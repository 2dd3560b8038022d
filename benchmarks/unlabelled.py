"""Trains MiniLM on a BEIR folder's corpus alone, with the defaults, and judges it on that folder's test queries."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import regraft

from harness import MINILM

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", default="fp32", help="for training; bf16 is quicker where the processor has it")
    parser.add_argument("--output", type=Path, help="keeps the rows and the run")
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.ERROR)
    regraft.tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        folder, started = arguments.output or Path(scratch), time.monotonic()
        rows, [corpus] = folder / "rows.parquet", arguments.folder.glob("corpus.*")
        regraft.mine(MINILM, corpus, rows, queries="spans")
        mined, train = time.monotonic(), {"precision": arguments.precision, "max_tokens": 8192}
        model = regraft.train(task="embed", model=MINILM, data={"train": rows}, train=train, output=folder / "run")
        print(
            f"Mined in {(mined - started) / 60:.1f} minutes, trained in {(time.monotonic() - mined) / 60:.1f}",
            flush=True,
        )
        print(f"BM25: nDCG@10 {regraft.evaluate('bm25', arguments.folder)['ndcg@10']:.3f}")
        for name, hybrid in (("Dense", False), ("Hybrid", True)):
            metrics = regraft.evaluate(model, arguments.folder, baseline=MINILM, hybrid=hybrid)
            low, high = (metrics[f"difference/ndcg@10/{end}"] for end in ("low", "high"))
            print(
                f"{name}: {metrics['baseline/ndcg@10']:.3f} to {metrics['ndcg@10']:.3f} ({low:+.3f} to {high:+.3f})",
                flush=True,
            )
