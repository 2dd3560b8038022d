"""A cross-encoder: a query and a document in, a score out."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from regraft.core.errors import DataError
from regraft.core.media import NOUNS, Content
from regraft.core.tokens import Tokens
from regraft.inputs.pairs import DECODER_TEMPLATE, encode_pairs
from regraft.models.embedders.sentence_format import pair_template
from regraft.models.embedders.settings import RerankerSettings
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.saving.check_media import check_row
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
        return self.count_truncated(encode_pairs(self.encoder, list(map(self._read_pair, pairs)), self.template))

    def inputs_to_check(self) -> Sequence[Any]:
        pairs = list(self.check_inputs)
        for kind in self.tuned_media:
            with suppress(DataError):  # `model.max_length` may have no room for it.
                encode_pairs(self.encoder, [self._read_pair(pair := ["What", check_row(kind)])], self.template)
                pairs.append(pair)
        return pairs

    def _read_pair(self, pair: Any) -> tuple[Content, Content]:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or any(isinstance(side, int | float | list | None) for side in pair):
            others = "".join(f" or {NOUNS[kind]}s" for kind in self.backbone.media_kinds)
            raise DataError(f"A reranker scores (query, document) pairs of strings{others}, not {pair!r:.60}.")
        return self.read_input(pair[0], "A query"), self.read_input(pair[1], "A document")

    def compatibility_warnings(self) -> list[str]:
        warnings = super().compatibility_warnings()
        if self.template:
            warnings.append(f"Other libraries must be given each pair as one text, written as {self.template!r}.")
        return warnings
