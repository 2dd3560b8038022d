"""Offline, a model is not loaded without a file that it may have, and that would change its outputs."""

import re

from regraft.models.embedders import sentence_format
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import OPTIONAL_FILES, VOCABULARY_FILES
from regraft.models.saving.folders import MANIFEST

DESCRIBING_FILES = (MANIFEST, *sentence_format.DESCRIBING_FILES, "angle_config.json", "angle.config")
# Those that an embedder or a scorer asks for only once it has read the others.
FURTHER_FILES = re.compile(r"sentence_.*_config\.json|artifact\.metadata")


def refuse_gaps(source: Source, kind: str, with_tokenizer: bool) -> None:
    for place in source.lineage:
        # Online, this makes each file or its absence known to the cache, for whichever task comes later.
        for name in (*DESCRIBING_FILES, "generation_config.json"):
            place.file(name)
        needed = ["adapter_config.json"]
        if kind != "policy":
            needed += [*DESCRIBING_FILES, *filter(FURTHER_FILES.fullmatch, place.not_cached)]
        else:  # A whole language model says all in the files that transformers reads.
            needed += [MANIFEST] if place.adapter else ["generation_config.json"]
        if place.manifest or place.file("modules.json"):  # Either says more than AnglE's file.
            needed = [name for name in needed if not name.startswith("angle")]
        if with_tokenizer:
            needed += OPTIONAL_FILES
            with_tokenizer = not any(map(place.file, VOCABULARY_FILES))
        place.refuse_unknown(needed)
