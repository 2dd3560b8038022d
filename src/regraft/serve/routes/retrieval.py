"""The HTTP routes of embedders and rerankers."""

import base64
import uuid
from collections.abc import Collection, Hashable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PositiveInt
from scipy.special import expit

from regraft.core.errors import SettingsError
from regraft.core.media import Content, MediaKind, split_content
from regraft.data.cells import ensure_list
from regraft.data.media.contents import as_object, join_content, read_input
from regraft.models.embedders.embedder import Embedder
from regraft.serve.routes.base import BatchedRoutes, Body, ModelOutput, Refusal, Scores, usage, with_token_counts


def _as_parts(document: Any) -> Any:
    """A document may be a string, `{text, image}`, a list of content parts, or `{content}` with such a list."""
    if isinstance(document, dict) and document.keys() == {"content"}:
        document = document["content"]
    if isinstance(document, list) and not all(isinstance(part, dict) for part in document):
        return None  # Token ids, which are refused as not being a string.
    return [document] if isinstance(document, dict) else document


Input = Annotated[str | list[dict[str, Any]], BeforeValidator(_as_parts)]  # `read_media` makes it a `Content`.


def read_parts(value: Input, title: str, kinds: Collection[MediaKind]) -> Content:
    """It gives no folder, so no file is read."""
    parts = [split_content(read_input(part, title, kinds.__contains__, None)) for part in ensure_list(value)]
    return join_content([item for media, _ in parts for item in media], "".join(text for _, text in parts))


def _as_inputs(value: Any) -> Any:
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first[0] if isinstance(first, list) and first else first, int):
        problem = "input: Send texts. Token ids may be another tokenizer's."
        raise Refusal(400, f"{problem} Give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False.", "input")
    return [value] if isinstance(value, str | dict) else value


class EmbeddingsBody(Body):
    routes, inputs_field, may_hold_media = ("/v1/embeddings",), "input", True

    input: Annotated[list[Input], BeforeValidator(_as_inputs)] = Field(min_length=1)
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None
    role: Literal["query", "document"] | None = Field(None, validation_alias=AliasChoices("role", "input_type"))


class RerankBody(Body):
    routes, inputs_field, may_hold_media = ("/v1/rerank", "/v2/rerank"), "documents", True

    query: Input
    documents: list[Input] = Field(min_length=1)
    top_n: PositiveInt | None = None
    return_documents: bool = False


class Embeddings(BatchedRoutes):
    bodies = (EmbeddingsBody,)
    model: Embedder

    def read_media(self, body: Any) -> None:
        body.input = [read_parts(value, f"Item {i}", self.media_kinds) for i, value in enumerate(body.input)]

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

    def read_media(self, body: Any) -> None:
        body.query = read_parts(body.query, "The query", self.media_kinds)
        body.documents = [read_parts(value, f"Item {i}", self.media_kinds) for i, value in enumerate(body.documents)]

    def read(self, body: Any) -> tuple[Hashable, list[Any]]:
        _, query_text = split_content(body.query)
        if len(query_text) * len(body.documents) > 8 * self.max_body_bytes(RerankBody):
            raise SettingsError("query is too long to be read once for each of so many documents.")
        return None, [(body.query, document) for document in body.documents]

    def response(self, body: Any, outputs: Sequence[ModelOutput]) -> dict[str, Any]:
        ranked = []
        for index, output in sorted(enumerate(outputs), key=lambda pair: -pair[1].value)[: body.top_n]:
            ranked.append({"index": index, "relevance_score": float(expit(output.value)), "score": output.value})
            if body.return_documents:
                ranked[-1]["document"] = as_object(body.documents[index])
        return {"id": uuid.uuid4().hex, "model": self.name, "results": ranked, "usage": usage(outputs)}
