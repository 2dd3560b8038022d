"""A text or a chat in, a score out."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from regraft.backbone.backbone import Placement
from regraft.backbone.model import Floats
from regraft.backbone.scorer import Scorer
from regraft.backbone.settings import ChatSettings, ScorerSettings
from regraft.backbone.source import Source
from regraft.backbone.text.dialogues import DialogueEncoder
from regraft.chats import read_dialogues
from regraft.errors import DataError
from regraft.tokens import Tokens


class RewardModelSettings(ScorerSettings, ChatSettings):
    pass


class RewardModel(Scorer):
    """`score` takes strings and chats. Get one from `regraft.load` or `regraft.train`."""

    kind = "reward"
    card = "A reward model", "text-classification", 'model.score(["a prompt and its answer"])'
    settings_type = RewardModelSettings
    check_inputs: Sequence[Any] = (
        "How do I boil an egg? Lower it into simmering water, and take it out after seven minutes.",
        "How do I boil an egg? No idea.",
        "Thank you!",
    )

    def __init__(self, source: Source, settings: RewardModelSettings, placement: Placement) -> None:
        super().__init__(source, settings, placement)
        self.dialogues = DialogueEncoder(self.encoder, self.backbone.template_options)
        # What it was trained on, so that RL can put completions to it in the same form. None for another's model.
        self.reads_chats: bool | None = placement.chats if placement.training else source.manifest.get("reads_chats")

    def _write_parts(self, folder: Path) -> dict[str, Any]:
        return super()._write_parts(folder) | {"reads_chats": self.reads_chats}

    def score(self, items: Iterable[Any]) -> Floats:
        if isinstance(items, str):
            raise DataError("score takes a list of texts or chats. For one, use score([text]).")
        return super().score(items)

    def tokenize(self, items: Sequence[Any]) -> list[Tokens]:
        for item in items:
            if isinstance(item, list | tuple) and item and all(isinstance(part, str) for part in item):
                raise DataError(
                    f"A reward model scores strings and lists of {{role, content}} messages, not {item!r:.60}. "
                    "For (query, document) pairs, load the model with task=rerank."
                )
        return self.counted(self.dialogues.encode(read_dialogues(items)))
