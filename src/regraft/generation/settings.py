"""The settings of a policy, and of how it decodes."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from regraft.core.settings import Settings
from regraft.models.settings import ChatSettings

Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.1, le=10)]
LogitBias = dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]]


class Decoding(Settings):
    max_new_tokens: PositiveInt | None = Field(
        None, description="The longest completion. Default: until the model stops, or its context is full."
    )
    temperature: NonNegativeFloat = Field(0.0, description="0 is greedy.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample among the likeliest tokens that hold this share.")
    top_k: PositiveInt | None = Field(None, description="Sample among so many of the likeliest tokens.")
    min_p: float = Field(0.0, ge=0, le=1, description="Sample among the tokens at least this likely, beside the best.")
    stop: list[str] | str = Field([], description="Texts that end a completion, besides the model's end tokens.")
    presence_penalty: Penalty = Field(0.0, description="Taken from the logit of each token that the reply has already.")
    frequency_penalty: Penalty = Field(0.0, description="Likewise, once for each time that the reply has it.")
    repetition_penalty: RepetitionPenalty = Field(
        1.0, description="Scales down the logits of the tokens in the prompt and the reply, as in transformers."
    )
    logit_bias: LogitBias = Field({}, description="By token id, what is added to its logit, from -100 to 100.")
    json_schema: str | None = Field(
        None, alias="schema", description="A JSON Schema, or its file, that every finished reply obeys."
    )

    @field_validator("json_schema", mode="before")
    @classmethod
    def _as_json_text(cls, schema: Any) -> str | None:
        """The schema's own text, so that a run records its content and not a file's name."""
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        elif isinstance(schema, str | Path):
            try:
                is_text = str(schema).lstrip().startswith("{")
                schema = json.loads(str(schema) if is_text else Path(schema).expanduser().read_bytes()) or {}
            except OSError as error:
                raise ValueError(f"cannot read {schema!s:.200}: {error.strerror}.") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{schema!s:.200} is not valid JSON: {error}.") from None
        if not isinstance(schema, dict | None):
            raise ValueError(f"give a JSON Schema, its file or a pydantic class, and not {schema!r:.60}.")
        if isinstance(schema, dict) and "name" in schema and "schema" in schema:  # As a schema, it allows anything.
            raise ValueError("give the JSON Schema itself, which is under `schema` in OpenAI's format.")
        return None if schema is None else json.dumps(schema, default=str)

    @field_validator("stop")
    @classmethod
    def _as_list(cls, stop: list[str] | str) -> list[str]:
        return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


class SeededDecoding(Decoding):
    seed: NonNegativeInt | None = Field(None, description="For sampling. Default: a new one at each call.")


class PolicySettings(ChatSettings):
    train_chat_tokens: bool = Field(
        True, description="An adapter also trains the rows of the template's tokens that the base never trained."
    )
    text_only: bool = Field(
        False, description="Leave out a vision-language checkpoint's towers, where its class allows."
    )
    source_language: str | None = Field(
        None, description="For a translator such as NLLB, the prompts' language code. Default: the tokenizer's."
    )
    target_language: str | None = Field(None, description="The completions' language code. Default: the tokenizer's.")
