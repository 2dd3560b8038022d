"""Tool calls through the server, the tokens that a prefix tree saves on reasoning chats, and the time to step 1.

python benchmarks/chats.py tools | tokens | start [ROWS]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first two thirds of each list are for training, and the rest for the requests that are tried.
VALUES = {
    "city": "Oslo Lima Cairo Denver Osaka Perth Porto Delhi Accra Quito Hanoi Turin Lyon Dakar Seoul Malmo Austin Graz",
    "person": "Ada Bo Chen Dana Emil Farah Gus Hana Ivan Jo Kemal Lena Mina Noor Omar Pia Ravi Sara",
    "item": "milk rice nails tape soap lemons stamps candles flour "
    "socks honey glue pears string yeast batteries figs ink",
}
TOOLS = {
    "get_weather": (
        {"city": "string", "days": "integer"},
        "Weather in {city} for {days} days?|Give me a {days}-day forecast for {city}.|"
        "Will it rain in {city} over the next {days} days?",
    ),
    "call_person": ({"person": "string"}, "Call {person}.|Get {person} on the phone.|Can you ring {person} for me?"),
    "set_timer": (
        {"minutes": "integer"},
        "Set a timer for {minutes} minutes.|Wake me in {minutes} minutes.|Start a {minutes} minute countdown.",
    ),
    "add_to_list": (
        {"item": "string", "count": "integer"},
        "Add {count} of {item} to my list.|I need to buy {item}, {count} please.|"
        "Put {item} on the shopping list, quantity {count}.",
    ),
}


def request(rng: random.Random, unseen: bool) -> tuple[str, list[Any], dict[str, Any]]:
    """A question, two tools of which one fits, and the right call."""
    names = rng.sample(list(TOOLS), 2)
    name = rng.choice(names)
    words = {key: values.split()[12:] if unseen else values.split()[:12] for key, values in VALUES.items()}
    arguments = {key: rng.choice(words.get(key) or range(2 + unseen, 90, 2)) for key in TOOLS[name][0]}
    kinds = ({key: {"type": kind} for key, kind in TOOLS[tool][0].items()} for tool in names)
    functions = [
        {"name": tool, "parameters": {"type": "object", "properties": kind}}
        for tool, kind in zip(names, kinds, strict=True)
    ]
    question = rng.choice(TOOLS[name][1].split("|")).format(**arguments)
    return (
        question,
        [{"type": "function", "function": function} for function in functions],
        {"name": name, "arguments": arguments},
    )


def tool_chat(rng: random.Random) -> dict[str, Any]:
    question, tools, call = request(rng, unseen=False)
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    rest = [{"role": "tool", "content": "ok"}, {"role": "assistant", "content": "Done."}]
    return {"messages": [{"role": "user", "content": question}, calling, *rest], "tools": tools}


def right_calls(model: str, *settings: str, count: int = 100) -> int:
    from concurrent.futures import ThreadPoolExecutor

    import openai

    command = [sys.executable, "-m", "regraft", "serve", model, "--port", "0", *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr or () if line.startswith("Serving")).split()[1]
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(
                base_url=address.removesuffix("/chat/completions"), api_key="none", http_client=direct
            )

            def is_right(seed: int) -> bool:
                question, tools, call = request(random.Random(seed), unseen=True)
                body = {"model": model, "messages": [{"role": "user", "content": question}], "tools": tools}
                chunks = client.chat.completions.create(**body, max_tokens=48, stream=True)
                functions = [delta.function for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
                return [
                    {"name": function.name, "arguments": json.loads(function.arguments)} for function in functions
                ] == [call]

            with ThreadPoolExecutor(16) as pool:
                return sum(pool.map(is_right, range(count)))
        finally:
            server.terminate()


def tools(scratch: Path) -> None:
    import regraft

    rng, started = random.Random(0), time.perf_counter()
    recipe = {"model": {"name": SMOL, "chat_template": "plain"}, "adapter": {"rank": 16}, "output": scratch / "run"}
    rows = [tool_chat(rng) for _ in range(320)]
    regraft.train(task="sft", data={"train": rows}, train={"batch_size": 8, "learning_rate": 1e-3}, **recipe)
    print(f"Trained in {time.perf_counter() - started:.0f} s.")
    tuned, untuned = right_calls(str(scratch / "run")), right_calls(SMOL, "model.chat_template=plain")
    print(f"Right calls of 100: {tuned} tuned, and {untuned} untuned.")


def tokens(scratch: Path) -> None:
    """Qwen3's template, as TRL bundles it, drops the reasoning of earlier turns."""
    import regraft

    template = Path(str(getattr(find_spec("trl"), "origin", ""))).parent / "chat_templates/qwen3.jinja"
    model, rng = regraft.load(SMOL, chat_template=str(template)), random.Random(0)

    def text(words: int) -> str:
        return " ".join(rng.choices(VALUES["item"].split(), k=words))

    for thought in (20, 100, 400):
        chat: list[dict[str, Any]] = [{"role": "system", "content": text(60)}]
        for _ in range(8):
            chat += [
                {"role": "user", "content": text(30)},
                {"role": "assistant", "content": text(60), "reasoning_content": text(thought)},
            ]
        by_turn = sum(map(len, model.dialogues.answer(chat[:2], chat[2:])))
        recipe = {"model": {"name": SMOL, "chat_template": str(template)}, "adapter": {"rank": 1}, "output": scratch}
        regraft.train(
            task="sft", data={"train": [{"messages": chat}]}, train={"recompute": True}, overwrite=True, **recipe
        )
        computed = json.loads((scratch / "run.json").read_text())["result"]["tokens"]
        print(f"Thoughts of {thought} words: {computed:,} tokens, and {by_turn:,} with a row for each turn.")


def start(scratch: Path, count: str = "100000") -> None:
    """Through the command alone, so that it also times an earlier release."""
    rng, words = random.Random(0), " ".join(VALUES.values()).split()
    with (scratch / "chats.jsonl").open("w") as file:
        for _ in range(int(count)):
            roles = ["user", "assistant"] * rng.randint(1, 4)
            chat = [{"role": role, "content": " ".join(rng.choices(words, k=rng.randint(10, 60)))} for role in roles]
            print(json.dumps({"messages": chat}), file=file)
    settings = ["task=sft", f"model={SMOL}", f"data.train={scratch}/chats.jsonl", f"output={scratch}/run"]
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "regraft", "train", *settings], stderr=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stderr or () if " examples, " in line)
        print(f"{time.perf_counter() - started:.1f} s to step 1.")
        run.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"tools": tools, "tokens": tokens, "start": start}[sys.argv[1]](Path(folder), *sys.argv[2:])
