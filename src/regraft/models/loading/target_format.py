"""Finds how an encoder-decoder's targets begin and end, so that training, sampling and `generate` agree."""

from dataclasses import replace
from typing import Any

import torch

from regraft.core.errors import ModelError, SettingsError
from regraft.engine.logits.logprobs import LanguageHead
from regraft.engine.media.encoders import reads_media
from regraft.inputs.targets import TargetFormat
from regraft.inputs.tokenizer import end_token, find_special_tokens, is_translator


def set_languages(tokenizer: Any, source_language: str | None, target_language: str | None) -> None:
    """Set the languages of a tokenizer that marks each text with its language's token."""
    if not is_translator(tokenizer):
        if source_language or target_language:
            raise SettingsError("model.source_language and model.target_language have no effect with this tokenizer.")
        return
    if not (target_language or tokenizer.tgt_lang):  # It would mark the targets with the sources' language.
        raise SettingsError(
            "This model's tokenizer marks each text with its language. Give its codes for them, as "
            "model.source_language and model.target_language."
        )
    try:
        tokenizer.tgt_lang = target_language or tokenizer.tgt_lang
        tokenizer.src_lang = source_language or tokenizer.src_lang
        are_known = tokenizer.unk_token_id not in {*tokenizer("")["input_ids"], *tokenizer(text_target="")["input_ids"]}
    except (KeyError, ValueError):
        are_known = False
    if not are_known:
        codes = " or ".join(filter(None, (source_language, target_language)))
        raise SettingsError(f"The tokenizer has no language {codes}. The model's card lists its codes.")


def resolve_target_format(network: Any, tokenizer: Any) -> TargetFormat:
    """The labels are those of `tokenizer(text_target=...)`. The generation config is set to begin as they do."""
    generation = network.generation_config
    if end_token(tokenizer) is None and reads_media(network) and isinstance(generation.eos_token_id, int):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(generation.eos_token_id)  # Moonshine's names none.
    eos_id = end_token(tokenizer)
    before, after = find_special_tokens(tokenizer, False, as_target=True)
    if eos_id is None:
        raise ModelError("The tokenizer has no EOS token, so a policy could not learn to stop.")
    after = after if eos_id in after else (*after, eos_id)
    if hasattr(tokenizer, "tgt_lang") and before:
        generation.forced_bos_token_id = before[0]
    forced = () if generation.forced_bos_token_id is None else (generation.forced_bos_token_id,)
    if before[: len(forced)] != forced:
        before = forced + before
    starts = [generation.decoder_start_token_id, getattr(network.config, "decoder_start_token_id", None)]
    if is_translator(tokenizer) and hasattr(network, "prepare_decoder_input_ids_from_labels"):
        # mBART begins with the labels' last token, which may be the language's.
        starts.insert(0, int(network.prepare_decoder_input_ids_from_labels(torch.tensor([before + after]))[0, 0]))
    start = next((token for token in (*starts, generation.bos_token_id) if token is not None), None)
    if start is None:
        raise ModelError(f"The config of {network.name_or_path} has no decoder_start_token_id to begin a target with.")
    generation.decoder_start_token_id = start
    return TargetFormat((start, *forced), before, after)


@torch.no_grad()
def as_model_writes(target_format: TargetFormat, head: LanguageHead) -> TargetFormat:
    """The format without the tokenizer's BOS, unless the model writes that after its start token, whatever its source.

    TrOCR's tokenizer adds one that the model never wrote, and Moonshine's is the start token again.
    """
    decoder_prompt, before, _ = target_format
    if len(decoder_prompt) > 1 or not before:
        return target_format
    trial = replace(head.engine.trunk.trial_sequences()[0], ids=decoder_prompt, reads=(0,), labels=before[:1])
    return target_format if head.logprobs([trial]).exp() > 0.5 else target_format._replace(before=())
