"""The HTTP routes of embedders and rerankers."""

import base64
import uuid
from collections.abc import Hashable, Sequence
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt
from scipy.special import expit

from regraft.core.errors import SettingsError
from regraft.models.embedders.embedder import Embedder
from regraft.serve.routes.base import Body, Endpoint, Result, Scores, Text, Texts, usage


class EmbeddingsBody(Body):
    input: Texts = Field(min_length=1)
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None
    role: Literal["query", "document"] | None = Field(None, validation_alias=AliasChoices("role", "input_type"))


class RerankBody(Body):
    query: str
    documents: list[Text] = Field(min_length=1)
    top_n: PositiveInt | None = None
    return_documents: bool = False


class Embeddings(Endpoint):
    routes, body, field = ("/v1/embeddings",), EmbeddingsBody, "input"
    model: Embedder

    def ask(self, body: EmbeddingsBody) -> tuple[Hashable, list[Any]]:
        self.model.check_truncation(body.dimensions)
        return (body.role, body.dimensions), body.input

    def compute(self, options: Any, items: list[Any]) -> list[Result]:
        role, dimensions = options
        sequences = self.model.tokenize(items, role)
        vectors = self.model.embed_tokens(sequences, dimensions)
        vectors = vectors if self.model.family == "dense" else self.model.to_json(vectors)
        return [Result(vector, len(s), s.truncated) for vector, s in zip(vectors, sequences, strict=True)]

    def answer(self, body: EmbeddingsBody, results: Sequence[Result]) -> dict[str, Any]:
        def written(vector: Any) -> Any:
            if self.model.family != "dense":  # Clients ask for base64 by default, and would read it as one vector.
                return vector
            packed = body.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()

        data = [{"object": "embedding", "index": i, "embedding": written(r.value)} for i, r in enumerate(results)]
        return {"object": "list", "data": data, "model": self.name, "usage": usage(results)}


class Reranking(Scores):
    routes, body, field = ("/v1/rerank", "/v2/rerank"), RerankBody, "documents"

    def ask(self, body: RerankBody) -> tuple[Hashable, list[Any]]:
        if len(body.query) * len(body.documents) > 8 * self.options.serve.max_body_bytes:
            raise SettingsError("query is too long to be read once for each of so many documents.")
        return None, [(body.query, document) for document in body.documents]

    def answer(self, body: RerankBody, results: Sequence[Result]) -> dict[str, Any]:
        ranked = [
            {"index": i, "relevance_score": float(expit(results[i].value)), "score": results[i].value}
            | ({"document": {"text": body.documents[i]}} if body.return_documents else {})
            for i in sorted(range(len(results)), key=lambda i: -results[i].value)[: body.top_n]
        ]
        return {"id": uuid.uuid4().hex, "model": self.name, "results": ranked, "usage": usage(results)}
