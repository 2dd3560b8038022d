"""Refuses to load a model offline if the cache cannot tell whether it has a file that would change its outputs."""

import re

from regraft.models.embedders import sentence_format
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import OPTIONAL_FILES, has_tokenizer
from regraft.models.saving.folders import MANIFEST

DESCRIBING_FILES = (MANIFEST, *sentence_format.DESCRIBING_FILES, "angle_config.json", "angle.config")
# An embedder or a scorer asks for these only after it has read the describing files.
FURTHER_FILES = re.compile(r"sentence_.*_config\.json|artifact\.metadata")


def check_cache_complete(source: Source, kind: str, needs_tokenizer: bool) -> None:
    for model in source.lineage:
        # Online, this caches each file or its absence, so that any task can load the model offline later.
        for name in (*DESCRIBING_FILES, "generation_config.json"):
            model.file(name)
        needed = ["adapter_config.json"]
        if kind != "policy":
            needed += [*DESCRIBING_FILES, *filter(FURTHER_FILES.fullmatch, model.not_cached)]
        else:  # A full language model is described by the files that transformers reads.
            needed += [MANIFEST] if model.adapter else ["generation_config.json"]
        if model.manifest or model.file("modules.json"):  # Either takes precedence over AnglE's config.
            needed = [name for name in needed if not name.startswith("angle")]
        if needs_tokenizer:
            needed += OPTIONAL_FILES
            needs_tokenizer = not has_tokenizer(model)
        model.refuse_unknown(needed)
