"""Makes a saved tokenizer's files those of its source, with only what training changed."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from regraft.core.files import read_json, write_json
from regraft.models.loading.source import SLOW_TOKENIZER_FILES, Source
from regraft.models.saving.ancestry import ancestors, lacks_source_files
from regraft.models.saving.source_files import copy_code, copy_files

CONFIG, SPECIAL_TOKENS, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # The name that every release of transformers knows.
# Where the source was, and how it was opened.
LOCAL_KEYS = re.compile(r"name_or_path|\w+_file|is_local|local_files_only")


def restore_tokenizer_files(folder: Path, tokenizer: Any, source: Source, is_generic: bool) -> None:
    """`tokenizer` came from `source`, and was just saved in `folder`. If `is_generic`, its class must not be used."""
    written = read_json(folder / CONFIG)
    donor = next((place for place in ancestors(source) if _can_lend_files(place, tokenizer)), None)
    original = (donor and donor.json(CONFIG)) or written
    config = {key: value for key, value in original.items() if not LOCAL_KEYS.fullmatch(key)}
    config |= _special_tokens(config, tokenizer)
    config |= {key: getattr(tokenizer, key) for key in ("model_max_length", "padding_side", "truncation_side")}
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes only a mapping under this name.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")

    if is_generic or written["tokenizer_class"] == "TokenizersBackend":
        config |= {"tokenizer_class": GENERIC_CLASS, "model_input_names": tokenizer.model_input_names}
        config.pop("auto_map", None)
    elif tokenizer_class_from_name(config.get("tokenizer_class") or GENERIC_CLASS) is not type(tokenizer):
        config |= {"tokenizer_class": written["tokenizer_class"], "model_input_names": tokenizer.model_input_names}
    # Older readers go by these keys, and not by tokenizer.json.
    framed = tokenizer("a")["input_ids"]
    for key, added in (("bos", framed[0] == tokenizer.bos_token_id), ("eos", framed[-1] == tokenizer.eos_token_id)):
        if f"add_{key}_token" in config or (is_generic and added):
            config[f"add_{key}_token"] = added

    added_tokens = tokenizer.added_tokens_decoder
    later_tokens = {token.content: number for number, token in added_tokens.items() if number >= tokenizer.vocab_size}
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] = {str(number): token.__getstate__() for number, token in added_tokens.items()}
    if (donor and donor.file(ADDED_TOKENS)) or (later_tokens and "added_tokens_decoder" not in config):
        write_json(folder / ADDED_TOKENS, later_tokens)
    if donor and (special := donor.json(SPECIAL_TOKENS)) is not None:
        write_json(folder / SPECIAL_TOKENS, special | _special_tokens(special, tokenizer))

    _write_chat_template(folder, config, tokenizer.chat_template, donor)
    write_json(folder / CONFIG, config)
    if donor:
        copy_files(donor, SLOW_TOKENIZER_FILES, folder)
        copy_code(donor, folder)


def _can_lend_files(source: Source, tokenizer: Any) -> bool:
    if lacks_source_files(source):
        return False
    if path := source.file("tokenizer.json"):
        return bool(tokenizers.Tokenizer.from_file(str(path)).get_vocab().items() <= tokenizer.get_vocab().items())
    return source.name == str(tokenizer.name_or_path)


def _special_tokens(recorded: dict[str, Any], tokenizer: Any) -> dict[str, str]:
    """Those that `recorded` lacks, or has otherwise."""
    contents = {key: token.get("content") if isinstance(token, dict) else token for key, token in recorded.items()}
    named = {key: getattr(tokenizer, key) for key in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    return {key: token for key, token in named.items() if token is not None and contents.get(key) != token}


def _write_chat_template(folder: Path, config: dict[str, Any], template: Any, donor: Source | None) -> None:
    """Into the config as well as its own file, and into a processor's file if the template is a new one."""
    original = config.pop("chat_template", None)
    if donor and (path := donor.file("chat_template.jinja")):
        original = path.read_text("utf-8")
    if isinstance(template, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    elif template:
        config["chat_template"] = template
        if template != original and (folder / "chat_template.json").exists():
            write_json(folder / "chat_template.json", {"chat_template": template})
