"""Chooses a model's chat template, and saves the template's options inside it as defaults."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from regraft.core.errors import ModelError, SettingsError
from regraft.core.progress import log
from regraft.core.run_files import RECORD
from regraft.inputs.chat_template import plain_template, reserved_options, template_source
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import load_tokenizer

PLAIN = "plain"
DEFAULTS = re.compile(r"\A\{#- regraft's defaults -#\}.*?\{#- end #\}", re.DOTALL)
TOKEN_LIKE = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>")


def named_template(name: str | None, trust_remote_code: bool) -> tuple[Any, list[str]]:
    """The template that `model.chat_template` names and, if it names a model, the added tokens that it uses."""
    if name in (None, PLAIN) and not Path(PLAIN).is_file():
        return name, []
    path = Path(str(name)).expanduser()
    if path.is_file():
        try:
            text = path.read_text("utf-8-sig")
            return (json.loads(text)["chat_template"] if path.suffix == ".json" else text), []
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SettingsError(f"model.chat_template: cannot read a template from {name}: {error}.") from None
    try:
        source = Source.find(str(path / "model") if (path / RECORD).is_file() else str(name))
    except ModelError as error:
        raise SettingsError(f"model.chat_template must be a file, a model or `plain`. {error}") from None
    tokenizer = load_tokenizer(source.name, source.revision, trust_remote_code)
    if not tokenizer.chat_template:
        raise SettingsError(f"model.chat_template: {name} has no chat template.")
    added = (token.content for token in tokenizer.added_tokens_decoder.values())
    return tokenizer.chat_template, [token for token in added if token.strip() and token in template_source(tokenizer)]


def use_template(tokenizer: Any, template: Any, options: Mapping[str, Any]) -> None:
    """Set the template (None keeps the tokenizer's), and check that it reads every option."""
    if template is not None:
        tokenizer.chat_template = plain_template(tokenizer) if template == PLAIN else template
        if missing := sorted({*TOKEN_LIKE.findall(template_source(tokenizer))} - tokenizer.get_added_vocab().keys()):
            log.warning("The chat template writes %s, which are no tokens here. See model.new_tokens.", missing)
    tokenizer.chat_template = _map_templates(tokenizer.chat_template, lambda text: DEFAULTS.sub("", text))
    for key in options:
        if not key.isidentifier() or key in reserved_options(tokenizer) or key not in template_source(tokenizer):
            raise SettingsError(f"model.chat_template_kwargs.{key} has no effect: the chat template does not read it.")


def with_defaults(template: Any, options: Mapping[str, Any]) -> Any:
    """The template with `options` as its defaults, so that other libraries render the same text without them."""
    lines = "".join(f"{{%- set {key} = {key} if {key} is defined else {value!r} %}}" for key, value in options.items())
    header = f"{{#- regraft's defaults -#}}{lines}{{#- end #}}" if options else ""
    return _map_templates(template, lambda text: header + text)


def _map_templates(template: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each of a tokenizer's templates: none, one, or a dict of named ones."""
    if isinstance(template, dict):
        return {name: change(text) for name, text in template.items()}
    return change(template) if template else template
