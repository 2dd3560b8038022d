"""32 clients on loopback for a minute, against offline `predict` on the same texts. DATA is JSON Lines with `text`."""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from regraft.commands import infer

from harness import MINILM, read_rows

CLIENTS = 32


async def load(port: int, texts: list[str], each: int, seconds: float) -> tuple[float, Counter[int]]:
    """Plain sockets, since the clients share the server's cores and a full HTTP library would take much of one."""
    stream, statuses, started = cycle(texts), Counter[int](), time.monotonic()

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while time.monotonic() < started + seconds:
            body = json.dumps({"input": list(islice(stream, each)), "encoding_format": "base64"}).encode()
            writer.write(
                b"POST /v1/embeddings HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            answer = json.loads(await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0])))
            statuses[int(head.split()[1]) if len(answer.get("data", ())) == each else 0] += 1
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return statuses[200] * each / (time.monotonic() - started), statuses


def offline(texts: list[str]) -> float:
    """Texts a second, less the time that it takes to load the model."""
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for count in (1, 1, len(texts)):
            Path(folder, "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[:count]))
            started = time.monotonic()
            infer.predict(MINILM, f"{folder}/in.jsonl", Path(folder, "out.jsonl"), [], overwrite=True)
            times.append(time.monotonic() - started)
    return len(texts) / (times[2] - times[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--each", type=int, default=1, help="texts in a request")
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    texts = [row["text"] for row in read_rows(arguments.data, 3000)]
    alone = offline(texts)
    command = [sys.executable, "-m", "regraft", "serve", MINILM, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(next(match for line in server.stderr or () if (match := re.search(r"127.0.0.1:(\d+)", line)))[1])
            served, statuses = asyncio.run(load(port, texts, arguments.each, arguments.seconds))
        finally:
            server.terminate()
    print(f"predict: {alone:.0f} texts a second. Served: {served:.0f}, or {served / alone:.0%}.")
    print(f"{statuses.total():,} requests, {statuses.total() - statuses[200]} errors.")


if __name__ == "__main__":
    main()
