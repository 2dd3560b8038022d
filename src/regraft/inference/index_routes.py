"""The HTTP route of a search index."""

import json
import os
from collections.abc import Hashable, Sequence
from typing import Any

from pydantic import Field, PositiveInt

from regraft.core.errors import SettingsError
from regraft.core.media import KINDS, MediaKind
from regraft.models.options import LoadOptions
from regraft.retrieval.index.index import Index
from regraft.retrieval.pipeline import RerankSettings, SearchSettings
from regraft.serve.routes.base import BatchedRoutes, Body, ModelOutput
from regraft.serve.routes.retrieval import Input, read_parts
from regraft.serve.settings import ServeSettings


class IndexServeOptions(RerankSettings, LoadOptions):
    serve: ServeSettings = ServeSettings()


class SearchBody(Body):
    routes, inputs_field, may_hold_media = ("/search",), "query", True

    query: Input
    top_k: PositiveInt = Field(10, strict=True)
    where: dict[str, Any] = Field({})

    def count_inputs(self) -> int:
        return 1


class Searches(BatchedRoutes):
    bodies = (SearchBody,)
    model: Index

    def __init__(self, model: Index, name: str, options: IndexServeOptions) -> None:
        super().__init__(model, name, options)
        self.compute((1, "{}"), ["A first query loads the vectors and any reranker, and checks the settings."])

    @property
    def media_kinds(self) -> set[MediaKind]:
        return self.model.media_kinds

    def read_media(self, body: Any) -> None:
        body.query = read_parts(body.query, "The query", self.media_kinds)

    def read(self, body: SearchBody) -> tuple[Hashable, list[Any]]:
        if body.top_k > (limit := self.options.serve.max_inputs):
            raise SettingsError(f"top_k is over the limit of {limit}.")
        return (body.top_k, json.dumps(body.where)), [body.query]

    def compute(self, options: Any, inputs: list[Any]) -> list[ModelOutput]:
        top_k, where = options
        values = {key: getattr(self.options, key) for key in RerankSettings.model_fields}
        values["candidates"] = values["candidates"] and max(values["candidates"], top_k)
        settings = SearchSettings.parse(values | {"top_k": top_k, "where": json.loads(where)})
        return list(map(ModelOutput, self.model.results(inputs, settings)))

    def response(self, body: SearchBody, outputs: Sequence[ModelOutput]) -> dict[str, Any]:
        results = [row | {kind: self._relative(row[kind]) for kind in KINDS if kind in row} for row in outputs[0].value]
        return {"results": results}

    def _relative(self, source: str | list[str]) -> Any:
        """Clients must not see the user's folders."""
        if isinstance(source, list):
            return list(map(self._relative, source))
        is_file = not source.startswith("data:")
        return os.path.relpath(source, self.model.snapshot.manifest.corpus_folder) if is_file else source
