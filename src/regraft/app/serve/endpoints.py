"""For each kind of model: its routes, what a request asks of the model, and the answer's shape."""

import base64
import json
import secrets
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

from scipy.special import expit

from regraft.app.serve.bodies import Body, ChatBody, EmbeddingsBody, PredictBody, RerankBody, ScoreBody
from regraft.backbone.scorer import Scorer
from regraft.errors import SettingsError
from regraft.io.spelling import Spelling
from regraft.policy.model import Decoding, Policy, own_seeds
from regraft.retrieval.embedder import Embedder
from regraft.tables.model import TabularModel


class Result(NamedTuple):
    value: Any
    tokens: int = 0
    cut: bool = False


class Endpoint(ABC):
    routes: ClassVar[tuple[str, ...]]
    body: ClassVar[type[Body]]
    field: ClassVar[str]  # The one that holds the inputs.

    def __init__(self, model: Any, name: str, options: Any) -> None:
        self.model, self.name, self.options = model, name, options

    def count(self, body: Any) -> int:
        return len(getattr(body, self.field))

    @abstractmethod
    def ask(self, body: Any) -> tuple[Hashable, list[Any]]:
        """The options and the items to compute."""

    @abstractmethod
    def compute(self, options: Any, items: list[Any]) -> list[Result]:
        """The items of several requests at once, in the model's thread."""

    @abstractmethod
    def answer(self, body: Any, results: Sequence[Result]) -> dict[str, Any] | str:
        """JSON, or a stream of server-sent events."""


class Embeddings(Endpoint):
    routes, body, field = ("/v1/embeddings",), EmbeddingsBody, "input"
    model: Embedder

    def ask(self, body: EmbeddingsBody) -> tuple[Hashable, list[Any]]:
        self.model.check_cut("dimensions", body.dimensions, "layers", None)
        return (body.role, body.dimensions), body.input

    def compute(self, options: Any, items: list[Any]) -> list[Result]:
        role, dimensions = options
        sequences = self.model.tokenize(items, role)
        vectors = self.model.embed_tokens(sequences, dimensions)
        return [Result(vector, len(s), s.cut) for vector, s in zip(vectors, sequences, strict=True)]

    def answer(self, body: EmbeddingsBody, results: Sequence[Result]) -> dict[str, Any]:
        def written(vector: Any) -> Any:
            packed = body.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()

        data = [{"object": "embedding", "index": i, "embedding": written(r.value)} for i, r in enumerate(results)]
        return {"object": "list", "data": data, "model": self.name, "usage": _usage(results)}


class Scores(Endpoint):
    routes: ClassVar[tuple[str, ...]] = ("/score",)
    body: ClassVar[type[Body]] = ScoreBody
    field = "input"
    model: Scorer

    def ask(self, body: Any) -> tuple[Hashable, list[Any]]:
        return None, [item if isinstance(item, str) else [turn.as_turn() for turn in item] for item in body.input]

    def compute(self, options: None, items: list[Any]) -> list[Result]:
        sequences = self.model.tokenize(items)
        scores = self.model.score_tokens(sequences).tolist()
        return [Result(score, len(s), s.cut) for score, s in zip(scores, sequences, strict=True)]

    def answer(self, body: Any, results: Sequence[Result]) -> dict[str, Any]:
        return {"scores": [result.value for result in results], "model": self.name, "usage": _usage(results)}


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
        return {"id": uuid.uuid4().hex, "model": self.name, "results": ranked, "usage": _usage(results)}


class Predictions(Endpoint):
    routes, body, field = ("/predict",), PredictBody, "rows"
    model: TabularModel

    def ask(self, body: PredictBody) -> tuple[Hashable, list[Any]]:
        # Read here, so that one request's cells never settle how another's are spelled.
        return None, self.model.read(body.rows, Spelling(body.decimal, body.dates))

    def compute(self, options: None, items: list[Any]) -> list[Result]:
        columns = self.model.predict_rows(items)
        return [Result(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]

    def answer(self, body: PredictBody, results: Sequence[Result]) -> dict[str, Any]:
        return {"predictions": [result.value for result in results], "model": self.name}


class Chat(Endpoint):
    routes, body, field = ("/v1/chat/completions",), ChatBody, "messages"
    model: Policy

    def count(self, body: ChatBody) -> int:
        return max(body.n or 1, len(body.messages))

    def ask(self, body: ChatBody) -> tuple[Hashable, list[Any]]:
        asked = body.model_dump(include={"temperature", "top_p", "stop"})
        asked["max_new_tokens"] = body.max_completion_tokens or body.max_tokens
        decoding = self.options.rollout.model_dump() | {key: value for key, value in asked.items() if value is not None}
        chats = [[message.as_turn() for message in body.messages]] * (body.n or 1)
        seeds = own_seeds(chats, secrets.randbits(63) if body.seed is None else body.seed % (1 << 64))
        return json.dumps(decoding), list(zip(chats, seeds, strict=True))

    def compute(self, options: str, items: list[Any]) -> list[Result]:
        chats, seeds = zip(*items, strict=True)
        completions = self.model.complete(chats, Decoding.model_validate_json(options), seeds)
        return [Result(completion, len(completion.prompt), completion.prompt.cut) for completion in completions]

    def answer(self, body: ChatBody, results: Sequence[Result]) -> dict[str, Any] | str:
        read, made = results[0].tokens, sum(len(result.value.sample.ids) for result in results)
        usage = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.name}
        choices = [
            {
                "index": index,
                "delta" if body.stream else "message": {"role": "assistant", "content": result.value.text},
                "finish_reason": "stop" if result.value.sample.ended else "length",
            }
            for index, result in enumerate(results)
        ]
        if not body.stream:
            return head | {"object": "chat.completion", "choices": choices, "usage": usage}
        events: list[dict[str, Any]] = [{"choices": [choice]} for choice in choices]
        events += [{"choices": [], "usage": usage}] * bool(body.stream_options and body.stream_options.include_usage)
        lines = [json.dumps(head | {"object": "chat.completion.chunk"} | event) for event in events]
        return "".join(f"data: {line}\n\n" for line in (*lines, "[DONE]"))


ENDPOINTS: dict[str, type[Endpoint]] = {
    "embed": Embeddings,
    "rerank": Reranking,
    "reward": Scores,
    "tabular": Predictions,
    "policy": Chat,
}


def _usage(results: Sequence[Result]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.tokens for result in results))
