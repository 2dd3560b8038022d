"""Samples under a nested schema: how many obey it, and their speed beside free samples of the same lengths."""

import argparse
import time
from collections import Counter
from itertools import product
from typing import Literal

import jsonschema
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

import regraft
from regraft.generation.settings import Decoding

JOBS = ["baker", "pilot", "nurse", "farmer", "teacher", "sailor", "judge", "painter", "miner", "chemist"]
CITIES = ["Oslo", "Lima", "Cairo", "Delhi", "Paris", "Tokyo", "Accra", "Perth", "Quito", "Rome"]


class Home(BaseModel):
    city: str = Field(max_length=12)


class Person(BaseModel):
    age: int = Field(ge=18, le=99)
    home: Home
    pets: list[Literal["cat", "dog", "bird"]] = Field(max_length=2)


def obeys(text: str) -> bool:
    try:
        jsonschema.validate(from_json(text), Person.model_json_schema())
        Person.model_validate_json(text, strict=True)
    except (ValueError, ValidationError, jsonschema.ValidationError):
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--batch", type=int, default=50)
    arguments = parser.parse_args()
    regraft.tune_process()
    model = regraft.load(arguments.model, task="sft")
    asks = [f"Invent a {job} who lives in {city}. Answer in JSON." for job, city in product(JOBS, CITIES)]
    chats = [[{"role": "user", "content": asks[index % len(asks)]}] for index in range(arguments.samples)]
    free = Decoding(temperature=1, max_new_tokens=512)
    held = Decoding.parse(dict(free) | {"json_schema": Person})
    model.generate(chats[:4], max_new_tokens=16)  # Warm-up.
    counts, seconds = Counter[str](), dict.fromkeys(("held", "free"), 0.0)
    for start in range(0, len(chats), arguments.batch):
        batch, began = chats[start : start + arguments.batch], time.process_time()
        seeds = [(start + index,) for index in range(len(batch))]
        completions = model.complete(batch, held, seeds)  # The first also makes llguidance's tables.
        middle = time.process_time()
        twins = model.requests(model.dialogues.prompts(batch), free, seeds)
        for twin, completion in zip(twins, completions, strict=True):
            # Its limit stays as it is, since that decides how many rows the KV cache admits.
            twin.should_stop = lambda sample, length=len(completion.sample.ids): len(sample.ids) == length  # noqa: B008
        with model.inference():
            model.new_sampler().sample(twins)
        seconds["held"] += middle - began
        seconds["free"] += time.process_time() - middle
        counts["tokens"] += sum(len(completion.sample.ids) for completion in completions)
        counts["finished"] += sum(completion.sample.ended for completion in completions)
        counts["obey"] += sum(completion.sample.ended and obeys(completion.text) for completion in completions)
        print(f"{start + len(batch)} samples: {dict(counts)}, seconds: {seconds}", flush=True)
    print(f"Of {len(chats)} samples, {counts['finished']} finished, and {counts['obey']} of those obey the schema.")
    speeds = {name: counts["tokens"] / spent for name, spent in seconds.items()}
    print(f"{counts['tokens']:,} tokens. A second of CPU time gives {speeds['held']:.1f} with the schema,", end=" ")
    print(f"and {speeds['free']:.1f} without: {speeds['held'] / speeds['free']:.1%}.")


if __name__ == "__main__":
    main()
