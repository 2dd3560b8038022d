"""The `model.*` settings of embedders and rerankers."""

from typing import Literal

from pydantic import Field, NonNegativeInt, field_validator

from regraft.core.settings import Settings
from regraft.inputs.pairs import split_template
from regraft.inputs.text import PLACEHOLDER
from regraft.models.embedders.token_formats import MODEL_TYPES
from regraft.models.pooling import check_pooling
from regraft.models.settings import PooledSettings, ScorerSettings


class Prompts(Settings):
    query: str | None = Field(None, description="A prefix, or a template with `{text}`. Default: the checkpoint's.")
    document: str | None = Field(None, description="The same, for documents.")

    @field_validator("query", "document")
    @classmethod
    def _one_placeholder(cls, prompt: str | None) -> str | None:
        if prompt and prompt.count(PLACEHOLDER) > 1:
            raise ValueError(f"a template holds {PLACEHOLDER} once.")
        return prompt


class EmbedderSettings(PooledSettings):
    pooling: str | None = Field(
        None,
        description="`mean`, `cls`, `last`, `max`, `weighted_mean` or `cls_mean`; `tokens` for a multi-vector model, "
        "`splade` for a sparse one. Default: the checkpoint's, else `mean` for encoders and `last` for decoders.",
    )
    prompts: Prompts = Prompts()
    similarity: Literal["cosine", "dot", "euclidean", "manhattan", "maxsim", "meanmaxsim"] | None = Field(
        None, description="How vectors are compared. Default: the checkpoint's, else `cosine`, `maxsim` or `dot`."
    )
    truncation_side: Literal["left", "right"] | None = Field(
        None, description="Where a long text is truncated. Default: as the tokenizer says."
    )
    dimensions: NonNegativeInt | None = Field(
        None, description="A vector is its first N numbers; 0 is all. Default: the checkpoint's `truncate_dim`."
    )

    @field_validator("pooling")
    @classmethod
    def _known_pooling(cls, name: str | None) -> str | None:
        return name if name is None or name in MODEL_TYPES else check_pooling(name)


class RerankerSettings(ScorerSettings):
    template: str | None = Field(
        None,
        description="How a pair is written, with `{query}` and then `{document}`; empty for the tokenizer's own pair "
        "encoding. Default: the checkpoint's, else a template for a decoder and empty for an encoder.",
    )

    @field_validator("template")
    @classmethod
    def _query_then_document(cls, template: str | None) -> str | None:
        if template:
            split_template(template)
        return template
