"""A cross-encoder: a query and a document in, a score out."""

from collections.abc import Sequence
from typing import Any

from regraft.core.errors import DataError
from regraft.core.tokens import Tokens
from regraft.inputs.pairs import DECODER_TEMPLATE, encode_pairs
from regraft.models.embedders.sentence_format import pair_template
from regraft.models.embedders.settings import RerankerSettings
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.scorer import Scorer


class Reranker(Scorer):
    """Scores (query, document) pairs. Get one from `regraft.load` or `regraft.train`."""

    kind = "rerank"
    card = "A reranker", "text-ranking", 'model.score([("a query", "a document")])'
    settings_type = RerankerSettings
    check_inputs: Sequence[Any] = (
        ["Where do owls sleep?", "Owls roost in hollow trees, barns and thick ivy during the day."],
        ["Where do owls sleep?", "Bread rises."],
        ["boiling point of water", "At sea level, water boils at 100 degrees Celsius."],
    )

    settings: RerankerSettings

    def __init__(self, source: Source, settings: RerankerSettings, placement: Placement) -> None:
        super().__init__(source, settings, placement)
        template = self.chosen.get("template")
        if template is None and self.trained and not source.manifest:
            template = pair_template(source, self.backbone.tokenizer)
        if template is None:
            template = DECODER_TEMPLATE if self.engine.decoder else ""
        self.template, self.settings = template, self.settings.updated({"template": template})
        self.tokenize([])  # Refuses a template that leaves no room for text.

    def tokenize(self, pairs: Sequence[Any]) -> list[Tokens]:
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)):
                raise DataError(f"A reranker scores (query, document) pairs of strings, not {pair!r:.60}.")
        return self.count_truncated(encode_pairs(self.encoder, pairs, self.template))

    def compatibility_warnings(self) -> list[str]:
        warnings = super().compatibility_warnings()
        if self.template:
            warnings.append(f"Other libraries must be given each pair as one text, written as {self.template!r}.")
        return warnings
