"""`make gpu-check`: every task and kernel against a plain reference, then timings beside the peers that are installed.

It downloads nothing, and writes one JSON file, again after each part. `--device cpu --small` only tries the script.
"""

import argparse
import gc
import json
import logging
import os
import sys
import tempfile
import time
import traceback
from contextlib import chdir
from importlib import metadata
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "tests")]  # The tests' tiny models and recipes.

import torch  # noqa: E402

from gpu.checks import checks  # noqa: E402
from gpu.timings import timings  # noqa: E402

LIBRARIES = ("torch", "transformers", "peft", "trl", "sentence-transformers")


class Notices(logging.Handler):
    """Collects the warnings that a fast path failed and fell back to a plain one."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if "slower" in record.getMessage():
            self.texts.append(record.getMessage())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=lambda text: Path(text).resolve(), default="gpu-check.json")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="time tiny models on few rows")
    parser.add_argument("--seconds", type=float, default=400, help="no part is begun after so many")
    parser.add_argument("parts", nargs="*", help="only those whose names begin so")
    arguments, started, notices = parser.parse_args(), time.monotonic(), Notices()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU here. To try the script itself, add --device cpu --small.")
    logging.getLogger("regraft").addHandler(notices)
    installed = {
        package.name.replace("_", "-").lower(): package.version for package in reversed(list(metadata.distributions()))
    }
    report = {"device": torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device, "parts": {}}
    report |= {"versions": {name: installed.get(name) for name in LIBRARIES}, "fallbacks": notices.texts}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for name, part in (checks(arguments.device) | timings(arguments.device)).items():
            if not name.startswith(tuple(arguments.parts or [""])):
                continue
            began = time.monotonic()
            try:
                result = part() if began - started < arguments.seconds else {"skipped": "for want of time"}
            except Exception:  # One fault must not hide the others.
                result = {"ok": False, "error": traceback.format_exc()[-3000:]}
            report["parts"][name] = result | {"took": round(time.monotonic() - began, 1)}
            print(name, json.dumps(report["parts"][name]), flush=True)
            arguments.output.write_text(json.dumps(report, indent=1))
            gc.collect()
            torch.cuda.empty_cache()
    failed = [name for name, result in report["parts"].items() if result.get("ok") is False] + notices.texts
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


main()
