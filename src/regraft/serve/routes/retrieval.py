"""The HTTP routes of embedders and rerankers."""

import base64
import uuid
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PositiveInt
from scipy.special import expit

from regraft.core.errors import SettingsError
from regraft.models.embedders.embedder import Embedder
from regraft.serve.routes.base import BatchedRoutes, Body, ModelOutput, Scores, as_list, usage, with_token_counts


def _as_text(document: Any) -> Any:
    """A document may be a string, `{text}`, or a list of `{text}`."""
    if isinstance(document, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in document):
        return "".join(part["text"] for part in document)
    return document["text"] if isinstance(document, dict) and "text" in document else document


class EmbeddingsBody(Body):
    routes, inputs_field = ("/v1/embeddings",), "input"

    input: Annotated[list[str], BeforeValidator(as_list)] = Field(min_length=1)
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None
    role: Literal["query", "document"] | None = Field(None, validation_alias=AliasChoices("role", "input_type"))


class RerankBody(Body):
    routes, inputs_field = ("/v1/rerank", "/v2/rerank"), "documents"

    query: str
    documents: list[Annotated[str, BeforeValidator(_as_text)]] = Field(min_length=1)
    top_n: PositiveInt | None = None
    return_documents: bool = False


class Embeddings(BatchedRoutes):
    bodies = (EmbeddingsBody,)
    model: Embedder

    def read(self, body: EmbeddingsBody) -> tuple[Hashable, list[Any]]:
        self.model.check_size(body.dimensions)
        return (body.role, body.dimensions), body.input

    def compute(self, options: Any, inputs: list[Any]) -> list[ModelOutput]:
        role, dimensions = options
        sequences = self.model.tokenize(inputs, role)
        vectors = self.model.embed_tokens(sequences, dimensions)
        return with_token_counts(vectors if self.model.family == "dense" else self.model.to_json(vectors), sequences)

    def response(self, body: EmbeddingsBody, outputs: Sequence[ModelOutput]) -> dict[str, Any]:
        def serialize(vector: Any) -> Any:
            if self.model.family != "dense":  # Never base64, which clients would decode as one dense vector.
                return vector
            if body.encoding_format == "base64":
                return base64.b64encode(vector.astype("<f4").tobytes()).decode()
            return vector.tolist()

        data = [{"object": "embedding", "index": i, "embedding": serialize(o.value)} for i, o in enumerate(outputs)]
        return {"object": "list", "data": data, "model": self.name, "usage": usage(outputs)}


class Reranking(Scores):
    bodies = (RerankBody,)

    def read(self, body: RerankBody) -> tuple[Hashable, list[Any]]:
        if len(body.query) * len(body.documents) > 8 * self.max_body_bytes(RerankBody):
            raise SettingsError("query is too long to be read once for each of so many documents.")
        return None, [(body.query, document) for document in body.documents]

    def response(self, body: RerankBody, outputs: Sequence[ModelOutput]) -> dict[str, Any]:
        ranked = []
        for index, output in sorted(enumerate(outputs), key=lambda pair: -pair[1].value)[: body.top_n]:
            ranked.append({"index": index, "relevance_score": float(expit(output.value)), "score": output.value})
            if body.return_documents:
                ranked[-1]["document"] = {"text": body.documents[index]}
        return {"id": uuid.uuid4().hex, "model": self.name, "results": ranked, "usage": usage(outputs)}
