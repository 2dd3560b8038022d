"""A game of warmer and colder, as an environment. Run this file to write its rows into `corridor/`.

The coin is four steps to the left or to the right. A player is told only whether each step went towards it, so no
reply is right by itself: that depends on the turns before.
"""

import json
import re
from pathlib import Path

DISTANCE = 4
RULES = (
    "You are in a corridor, looking for a coin. Each turn, reply with one word: left or right. "
    "If I say warmer, keep going. If I say colder, turn round."
)
OPENING = [
    {"role": "system", "content": RULES},
    {"role": "user", "content": "To practise: left or right?"},
    {"role": "assistant", "content": "right"},
    {"role": "user", "content": "Good. Now the game begins. left or right?"},
]


class Corridor:
    def reset(self, coin: int) -> None:
        self.coin, self.place = coin, 0

    def step(self, message: str) -> str | None:
        if not (way := re.match(r"\W*(left|right)\W*$", message.lower())):
            return "left or right?"
        move = 1 if way[1] == "right" else -1
        self.place += move
        if self.place == self.coin:
            return None
        return f"{way[1]} is {'warmer' if move * self.coin > 0 else 'colder'}. left or right?"

    def get_reward(self) -> float:
        """1 at the coin, and 0 at the start."""
        return self.place / self.coin


def found(environments: list[Corridor]) -> list[bool]:
    return [game.place == game.coin for game in environments]


if __name__ == "__main__":
    Path("corridor").mkdir(exist_ok=True)
    for name, count in {"train": 400, "dev": 64}.items():
        rows = ({"prompt": OPENING, "coin": DISTANCE * (-1) ** number} for number in range(count))
        Path(f"corridor/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
