"""Saves a tokenizer as its source's files with only what training changed, so that other libraries can load it."""

import copy
import re
from pathlib import Path
from typing import Any

import tokenizers
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from regraft.core.files import read_json, update_json, write_json
from regraft.core.progress import log
from regraft.inputs.tokenizer import SpecialTokens, find_special_tokens, is_translator
from regraft.inputs.transcription.whisper import WHISPER_OPTIONS, is_whisper
from regraft.models.loading.source import SLOW_TOKENIZER_FILES, Source
from regraft.models.loading.tokenizer import load_tokenizer
from regraft.models.saving.source_files import ancestors, copy_code, copy_files, lacks_source_files

CONFIG, SPECIAL_TOKENS, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # The name that every release of transformers knows.
# Keys that say where the source was and how it was opened.
LOCAL_KEYS = re.compile(r"name_or_path|\w+_file|is_local|local_files_only")


def save_tokenizer(
    tokenizer: Any, folder: Path, special: SpecialTokens, max_length: int | None, template: Any, source: Source
) -> None:
    """Save a copy that can pad and adds the `special` tokens itself, so that other libraries get our token ids."""
    saved = copy.deepcopy(tokenizer)
    if saved.pad_token is None:
        saved.pad_token = saved.eos_token or saved.unk_token
    saved.padding_side = saved.init_kwargs["padding_side"] = "right"
    saved.model_max_length, saved.chat_template = max_length or saved.model_max_length, template
    changed = special != find_special_tokens(saved, False)
    if changed and saved.is_fast:
        before, after = ([f"token{token_id}" for token_id in ids] for ids in special)
        saved.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", "$B", *after],
            special_tokens=[
                {"id": f"token{token_id}", "ids": [token_id], "tokens": [saved.convert_ids_to_tokens(token_id)]}
                for token_id in sorted({*special.before, *special.after})
            ],
        )
    saved.save_pretrained(folder)
    # Classes such as GPT-NeoX's rebuild the post-processor when loaded. The generic one takes the file as it is.
    _restore_files(folder, saved, source, is_generic=changed and saved.is_fast)
    if changed and not (saved.is_fast and find_special_tokens(load_tokenizer(str(folder)), False) == special):
        log.warning(
            "This tokenizer cannot be saved to add the EOS itself. Other libraries must append it to each text."
        )


def _restore_files(folder: Path, tokenizer: Any, source: Source, is_generic: bool) -> None:
    """Rewrite `save_pretrained`'s files to match the source's. With `is_generic`, name the generic class."""
    written = read_json(folder / CONFIG)
    donor = next((model for model in ancestors(source) if _has_same_vocabulary(model, tokenizer)), None)
    original = (donor.json(CONFIG) if donor else None) or written
    config = {key: value for key, value in original.items() if not LOCAL_KEYS.fullmatch(key)}
    config |= _changed_special_tokens(config, tokenizer)
    config |= {key: getattr(tokenizer, key) for key in ("model_max_length", "padding_side", "truncation_side")}
    if is_translator(tokenizer) and tokenizer.tgt_lang:
        config |= {"src_lang": tokenizer.src_lang, "tgt_lang": tokenizer.tgt_lang}
    if is_whisper(tokenizer):
        config |= {key: getattr(tokenizer, key) for key in (*WHISPER_OPTIONS, "predict_timestamps")}
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes only a mapping under this name.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")

    if is_generic or written["tokenizer_class"] == "TokenizersBackend":
        config |= {"tokenizer_class": GENERIC_CLASS, "model_input_names": tokenizer.model_input_names}
        config.pop("auto_map", None)
    elif tokenizer_class_from_name(config.get("tokenizer_class") or GENERIC_CLASS) is not type(tokenizer):
        config |= {"tokenizer_class": written["tokenizer_class"], "model_input_names": tokenizer.model_input_names}
    # Older readers go by these keys, and not by tokenizer.json.
    ids = tokenizer("a")["input_ids"]
    for key, added in (("bos", ids[0] == tokenizer.bos_token_id), ("eos", ids[-1] == tokenizer.eos_token_id)):
        if f"add_{key}_token" in config or (is_generic and added):
            config[f"add_{key}_token"] = added

    added_tokens = tokenizer.added_tokens_decoder
    extra_tokens = {token.content: index for index, token in added_tokens.items() if index >= tokenizer.vocab_size}
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added_tokens.items()}
    if (donor and donor.file(ADDED_TOKENS)) or (extra_tokens and "added_tokens_decoder" not in config):
        write_json(folder / ADDED_TOKENS, extra_tokens)
    if donor and (special := donor.json(SPECIAL_TOKENS)) is not None:
        write_json(folder / SPECIAL_TOKENS, special | _changed_special_tokens(special, tokenizer))

    _write_chat_template(folder, config, tokenizer.chat_template, donor)
    write_json(folder / CONFIG, config)
    if donor:
        copy_files([donor], SLOW_TOKENIZER_FILES, folder)
        copy_code(donor, folder)


def _has_same_vocabulary(source: Source, tokenizer: Any) -> bool:
    """Whether `source` has the original files of this tokenizer, which may have gained tokens since."""
    if lacks_source_files(source):
        return False
    if path := source.file("tokenizer.json"):
        return bool(tokenizers.Tokenizer.from_file(str(path)).get_vocab().items() <= tokenizer.get_vocab().items())
    return source.name == str(tokenizer.name_or_path)


def _changed_special_tokens(recorded: dict[str, Any], tokenizer: Any) -> dict[str, str]:
    """The tokenizer's special tokens that `recorded` lacks or has another value for."""
    contents = {key: token.get("content") if isinstance(token, dict) else token for key, token in recorded.items()}
    named = {key: getattr(tokenizer, key) for key in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    return {key: token for key, token in named.items() if token is not None and contents.get(key) != token}


def _write_chat_template(folder: Path, config: dict[str, Any], template: Any, donor: Source | None) -> None:
    """Put the template into `config` for older readers and, if it has changed, into the processor's file."""
    original = config.pop("chat_template", None)
    if donor and (path := donor.file("chat_template.jinja")):
        original = path.read_text("utf-8")
    if isinstance(template, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    elif template:
        config["chat_template"] = template
        if template != original and (folder / "chat_template.json").exists():
            update_json(folder / "chat_template.json", {"chat_template": template})
