"""The `parallel.*` settings."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from regraft.core.settings import Settings


class ParallelSettings(Settings):
    workers: PositiveInt | None = Field(None, description="Processes. Default: 1, or what torchrun gives.")
    strategy: Literal["ddp", "fsdp"] = Field("ddp", description="`fsdp` shards the weights over the processes.")
    tensor: PositiveInt = Field(1, description="How many processes split each layer's matrices between them.")
    sequence: PositiveInt = Field(1, description="How many processes split each sequence between them (Ulysses).")
    launcher: Literal["local", "ray"] = Field("local", description="`ray` runs the processes on a Ray cluster.")
    address: str | None = Field(None, description="Of a Ray cluster. Default: `RAY_ADDRESS`, else a new local one.")

    @model_validator(mode="after")
    def _fits_its_launcher(self) -> Self:
        if self.address and self.launcher != "ray":
            raise ValueError("parallel.address is for parallel.launcher=ray.")
        if self.tensor > 1 and self.sequence > 1:
            raise ValueError("parallel.tensor and parallel.sequence cannot both be above 1.")
        return self

    @property
    def tp_size(self) -> int:
        """How many processes get the same rows, for tensor or sequence parallelism."""
        return self.tensor * self.sequence
