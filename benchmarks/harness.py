"""What the sides of a benchmark share. It imports nothing that a peer's environment lacks."""

import gzip
import json
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

MINILM, SMOL, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
WARMUP, STEPS, SECONDS = 1, 20, 180  # A peer is timed for so many steps, or until it has taken so long.
began: list[float] = []  # When each of this process's runs came to its first step.
peaks: list[int] = []  # After each step of our first run. The peers write no model, so our writing is not counted.
after_step: list[Callable[[], None]] = []  # Each is called when one of our steps ends.


class Result(NamedTuple):
    seconds: list[float]  # Of each timed step.
    values: list[float]  # To hold against the other side's.
    flops: float = 0  # Needed by those steps: the matmuls with weights, without attention's or any replays.
    bytes_read: float = 0  # Of the weights in those steps, for work that waits for memory.


# From the data folder, a scratch folder and the number of steps. All works share the scratch folder's parent.
Side = Callable[[Path, Path, int], Result | None]


class Work(NamedTuple):
    title: str
    peer: str
    ours: Side
    peers: dict[str, Side]  # The leanest first.
    compared: str
    tolerance: float
    prepare: Side | None = None  # Makes what all sides start from.
    gap: Callable[[float, float], float] = lambda ours, theirs: abs(ours - theirs) / max(1, abs(theirs))
    check: tuple[Side, Side] | None = None  # Ours and the peer's, for the values, where the timed steps give none.
    compares_memory: bool = True  # Not if the peer works in a process of its own.


def read_rows(path: Path, count: int | None = None) -> list[dict[str, Any]]:
    packed = path.with_name(path.name + ".gz")
    with gzip.open(packed, "rt", encoding="utf-8") if packed.exists() else path.open(encoding="utf-8") as file:
        return list(map(json.loads, islice(file, count)))


def shuffled_rows(path: Path, count: int) -> list[dict[str, Any]]:
    """Fewer rows are the beginning of more."""
    rows = read_rows(path)
    return random.Random(0).sample(rows, len(rows))[:count]


def peak_memory(process: int | str = "self", kind: str = "VmHWM") -> int:
    """In bytes. Unlike getrusage's, this does not count what a process inherited from its starter."""
    return 1024 * int(re.findall(rf"{kind}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def layer_weights(network: Any) -> int:
    """How many weights each token is multiplied with, outside the output layer."""
    weights = {name: w for name, w in network.named_parameters() if re.search(r"\.\d+\.", name)}
    count = sum(w.numel() for name, w in weights.items() if w.ndim == 2 and ".experts." not in name)
    if experts := [w for name, w in weights.items() if w.ndim == 3 and ".experts." in name]:
        count += network.backbone.network.config.num_experts_per_tok * sum(w[0].numel() for w in experts)
    return count


def timed(work: Callable[[Any], Any], batches: Sequence[Any]) -> tuple[list[float], Any]:
    """The seconds of each batch after the first, and the result of the first."""
    times, first = list[float](), work(batches[0])
    _end_step()
    for batch in batches[WARMUP:]:
        started = time.perf_counter()
        work(batch)
        times.append(time.perf_counter() - started)
        _end_step()
        if sum(times) >= SECONDS:
            break
    return times, first


def note_step(record: dict[str, Any], model: Any) -> None:
    if record["step"] == 1 and "seconds" in record:
        began.append(time.time() - record["seconds"])
    if len(began) == 1:
        peaks.append(peak_memory())
    if "seconds" in record:
        _end_step()


def _end_step() -> None:
    for call in after_step:
        call()


def run_regraft(scratch: Path, steps: int, **recipe: Any) -> tuple[Any, list[dict[str, Any]]]:
    """Trains on the rows in their order, through the public API. Gives the model and every step's line."""
    import regraft

    order = {"train.max_steps": steps, "train.shuffle": False, "callbacks": [note_step]}
    model = regraft.train(output=scratch / "run", overwrite=True, device="cpu", **recipe, **order)
    return model, [line for line in read_rows(scratch / "run/metrics.jsonl") if "loss" in line]


def trainer_arguments(scratch: Path, steps: int, batch_size: int, parts: int = 1) -> dict[str, Any]:
    """The same work for a transformers `Trainer`: fp32, no activation checkpointing, the rows in order."""
    return {
        "output_dir": str(scratch / "peer"),
        "max_steps": WARMUP + steps,
        "per_device_train_batch_size": batch_size // parts,
        "gradient_accumulation_steps": parts,
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run_trainer(trainer: Any, logged: str = "loss") -> tuple[list[float], list[float]]:
    """The seconds of each timed step, and a logged figure of every step."""
    from transformers import TrainerCallback

    times: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            began.append(time.time())

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter())
            if len(times) > WARMUP and times[-1] - times[WARMUP - 1] >= SECONDS:
                raise TimeoutError  # PPO's trainer heeds no request to stop.

    trainer.add_callback(Clock())
    with suppress(TimeoutError):
        trainer.train()
    figures = [float(entry[logged]) for entry in trainer.state.log_history if logged in entry]
    return [end - start for start, end in pairwise(times[WARMUP - 1 :])], figures
