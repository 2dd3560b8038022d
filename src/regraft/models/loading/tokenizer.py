"""Loads a tokenizer, and saves one that other libraries can use."""

import copy
import re
from pathlib import Path
from typing import Any

from tokenizers import normalizers, processors
from transformers import AutoTokenizer

from regraft.core.errors import ModelError, summarize
from regraft.core.progress import log
from regraft.inputs.tokenizer import SpecialTokens, find_special_tokens
from regraft.models.loading.source import Source
from regraft.models.saving.tokenizer_files import restore_tokenizer_files
from regraft.models.settings import ModelSettings

# A folder with none of these has no tokenizer, though transformers would build an empty one from its config.
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", *SENTENCEPIECE_FILES)
OPTIONAL_FILES = ["tokenizer_config.json", "tokenizer.json", "chat_template.jinja"]
OPTIONAL_FILES += ["special_tokens_map.json", "added_tokens.json"]


def tokenizer_source(name: str) -> Source:
    """A folder, or a repository of the hub at its present commit. It need hold no model."""
    if Path(name).expanduser().exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return Source(str(Path(name).expanduser().resolve()))
    found = next(filter(None, map(Source(name).file, VOCABULARY_FILES)), None)
    return Source(name, found.parent.name if found else None)


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    source = Source(name, revision) if revision else tokenizer_source(name)
    source.refuse_unknown(OPTIONAL_FILES)  # transformers would go on without one that it failed to fetch.
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions for a damaged file.
        raise ModelError(f"Cannot load the tokenizer of {name}: {summarize(error)}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ModelError(f"The tokenizer of {name} has no vocabulary. Name another with model.tokenizer=NAME.")
    return tokenizer


def make_lowercase(tokenizer: Any) -> None:
    backend = tokenizer.backend_tokenizer
    steps = [normalizers.Lowercase()] + ([] if backend.normalizer is None else [backend.normalizer])
    backend.normalizer = normalizers.Sequence(steps)


def save_tokenizer(
    tokenizer: Any, folder: Path, frame: SpecialTokens, max_length: int | None, template: Any, source: Source
) -> None:
    """Save a copy that adds `frame` itself and can pad, so that other libraries make the ids that we do."""
    saved = copy.deepcopy(tokenizer)
    if saved.pad_token is None:
        saved.pad_token = saved.eos_token or saved.unk_token
    saved.padding_side = saved.init_kwargs["padding_side"] = "right"
    saved.model_max_length, saved.chat_template = max_length or saved.model_max_length, template
    changed = frame != find_special_tokens(saved, False)
    if changed and saved.is_fast:
        before, after = ([f"token{i}" for i in ids] for ids in frame)
        saved.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", "$B", *after],
            special_tokens=[
                {"id": f"token{i}", "ids": [i], "tokens": [saved.convert_ids_to_tokens(i)]}
                for i in sorted({*frame.before, *frame.after})
            ],
        )
    saved.save_pretrained(folder)
    # Classes such as GPT-NeoX's rebuild the post-processor when loaded. The generic one takes the file as it is.
    restore_tokenizer_files(folder, saved, source, is_generic=changed and saved.is_fast)
    if changed and (not saved.is_fast or find_special_tokens(load_tokenizer(str(folder), None, False), False) != frame):
        log.warning(
            "This tokenizer cannot be saved to add the EOS itself. Other libraries must append it to each text."
        )


def find_tokenizer(source: Source, settings: ModelSettings) -> tuple[Any, Source]:
    """The tokenizer, and where it was found."""
    if settings.tokenizer:
        place = tokenizer_source(settings.tokenizer)
        return load_tokenizer(place.name, place.revision, settings.trust_remote_code), place
    for place in source.lineage:
        if has_tokenizer(place):
            return load_tokenizer(place.name, place.revision, settings.trust_remote_code), place
    tried = ", ".join(place.name for place in source.lineage)
    raise ModelError(f"Found no tokenizer in: {tried}. Name one with model.tokenizer=NAME.")


def has_tokenizer(source: Source) -> bool:
    return any(map(source.file, VOCABULARY_FILES))
