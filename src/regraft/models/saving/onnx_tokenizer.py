"""Writes a `tokenizer.json` and prompts with which the `tokenizers` library alone gives a model's own tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from regraft.core.progress import log
from regraft.core.tokens import Tokens
from regraft.inputs.dialogues import DialogueEncoder
from regraft.inputs.pairs import split_template
from regraft.inputs.text import split_prompt
from regraft.inputs.tokenizer import Ids, find_ids, plain_ids
from regraft.models.embedders.embedder import prompt_of
from regraft.models.saving.onnx_inputs import encode

Prompt = dict[str, Any]  # What `encode` takes.
SHORT, SENTENCE = "Where do Owls sleep?", "In 3 Barns, or in a naïve café. "


def write_tokenizer(model: Any, folder: Path) -> dict[str, Prompt]:
    """Write the tokenizer's files, and return the model's prompts by role."""
    model.write_tokenizer(folder, model.max_length)
    prompts, source = _prompts(model), model.backbone.tokenizer
    if not source.is_fast:
        log.warning("This tokenizer has no tokenizer.json. Load it with transformers, and give it max_length.")
        return prompts
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = _post_processor(model)
    tokenizer.enable_truncation(_limit(model), direction=_truncation_side(model))
    pad_id = next(token for token in (source.pad_token_id, source.eos_token_id, 0) if token is not None)
    pad_id = pad_id if pad_id < model.engine.trunk.vocab_size else 0
    tokenizer.enable_padding(pad_id=pad_id, pad_token=source.convert_ids_to_tokens(pad_id))
    tokenizer.save(str(folder / "tokenizer.json"))
    if not all(_gives_our_tokens(model, tokenizer, role, prompt) for role, prompt in prompts.items()):
        log.warning("By itself, tokenizer.json gives other tokens than regraft does, so the outputs will differ.")
    return prompts


def _limit(model: Any) -> int:
    """An end token that is not scored has still taken a place."""
    after = model.encoder.special_tokens.after
    return int(model.max_length) - len(after) + len(_scored(model, after))


def _truncation_side(model: Any) -> str:
    if model.kind == "reward":
        return "left"
    return "right" if model.kind == "rerank" and model.template else str(model.backbone.tokenizer.truncation_side)


def _prompts(model: Any) -> dict[str, Prompt]:
    if model.kind == "reward":
        return {"default": _prompt(model, ["", ""], ["text"], _limit(model))}
    if model.kind == "rerank":
        parts = split_template(model.template or "{query}{document}")
        prompt = _prompt(model, parts, ["query", "document"], _limit(model))
        return {"default": prompt if model.template else prompt | {"template": None}}
    description, prompts = model.description, {}
    for role in (None, "query", "document", *description.named_prompts):
        parts = list(split_prompt(prompt_of(role, description, dict(model.settings.prompts))))
        limit = min(description.lengths.get(role, model.max_length), model.max_length)
        start = 0 if description.pool_prompt or not parts[0] else model.encoder.measure_template(*parts)[0]
        prompts["default" if role is None else role] = _prompt(model, parts, ["text"], limit) | {"pool_from": start}
    return prompts


def _prompt(model: Any, parts: list[str], fields: list[str], limit: int) -> Prompt:
    """The prompt whose template has a field between each two parts."""
    encoder, token_text = model.encoder, model.backbone.tokenizer.convert_ids_to_tokens
    is_cut_off = parts[-1] and _truncation_side(model) == "right"
    ending = _scored(model, encoder.measure_template("".join(parts[:-1]), parts[-1])[1]) if is_cut_off else ()
    # The tokenizer adds these, so a template that spells them out would double them.
    parts[0] = parts[0].removeprefix("".join(map(token_text, encoder.special_tokens.before)))
    parts[-1] = parts[-1].removesuffix(token_text(encoder.eos_id) if encoder.add_eos else "")
    first, *others = (part.replace("{", "{{").replace("}", "}}") for part in parts)
    template = first + "".join(f"{{{field}}}{part}" for field, part in zip(fields, others, strict=True))
    return {"template": template, "max_length": limit, "ending": list(ending), "pool_from": 0}


def _post_processor(model: Any) -> Any:
    """One that adds our special tokens, to a text and to a pair."""
    tokenizer, (before, after) = model.backbone.tokenizer, model.encoder.special_tokens
    after = _scored(model, after)
    single = [*(f"token{token}" for token in before), "$A", *(f"token{token}" for token in after)]
    pair, special_ids = [*single[: len(before) + 1], "$B", *single[len(before) + 1 :]], {*before, *after}
    if model.kind == "rerank" and not model.template:
        [sample], (a_ids, b_ids) = model.check_sequences([("a", "b")]), plain_ids(tokenizer, ["a", "b"])
        ids, types = list(sample.ids), sample.segments or [0] * len(sample)
        a_start = find_ids(a_ids, ids)
        b_start = find_ids(b_ids, ids, a_start + len(a_ids))
        pair = [f"token{token}:{type_id}" for token, type_id in zip(ids, types, strict=True)]
        pair[b_start : b_start + len(b_ids)] = [f"$B:{types[b_start]}"]
        pair[a_start : a_start + len(a_ids)] = [f"$A:{types[a_start]}"]
        special_ids |= {*ids} - {*a_ids, *b_ids}
    special_tokens = [
        {"id": f"token{token}", "ids": [token], "tokens": [tokenizer.convert_ids_to_tokens(token)]}
        for token in sorted(special_ids)
    ]
    return tokenizers.processors.TemplateProcessing(single, pair, special_tokens)


def _scored(model: Any, ids: Ids) -> Ids:
    """The ids without the end that a scorer takes for padding."""
    return ids[:-1] if ids[-1:] == (getattr(model, "skipped_end", None),) else ids


def _gives_our_tokens(model: Any, tokenizer: Any, role: str, prompt: Prompt) -> bool:
    texts = [SHORT, SHORT + SENTENCE * (prompt["max_length"] // 8)]
    inputs = encode(tokenizer, prompt, [{"text": text, "query": "Owls", "document": text} for text in texts])
    rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    expected = [_scored(model, sequence.ids) for sequence in _our_tokens(model, texts, role)]
    return [tuple(ids[mask == 1]) for ids, mask in rows] == expected


def _our_tokens(model: Any, texts: list[str], role: str) -> Sequence[Tokens]:
    if model.kind == "reward":
        return DialogueEncoder(model.encoder, truncates=True).encode(texts)
    if model.kind == "rerank":
        return list(model.tokenize([("Owls", text) for text in texts]))
    return list(
        model.tokenize(texts, role if role in ("query", "document", *model.description.named_prompts) else None)
    )
