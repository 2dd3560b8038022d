"""Token ids without special tokens, and the special tokens that a tokenizer adds around them."""

from typing import Any, NamedTuple

from regraft.core.errors import ModelError

Ids = tuple[int, ...]


class SpecialTokens(NamedTuple):
    before: Ids
    after: Ids


def plain_ids(tokenizer: Any, texts: list[str], as_target: bool = False) -> list[list[int]]:
    """Tokenize without special tokens and without truncation. An encoder-decoder's targets may have their own way."""
    if not texts:
        return []
    # A lone surrogate (half an emoji) is valid in JSON, but tokenizers refuse it.
    texts = [t if t.isascii() else t.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for t in texts]
    inputs = {"text_target" if as_target else "text": texts}
    return list(tokenizer(**inputs, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])


def end_token(tokenizer: Any) -> int | None:
    """The EOS id, or the separator's in a vocabulary such as BERT's, where that ends a text."""
    token_id: int | None = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return token_id


def is_translator(tokenizer: Any) -> bool:
    """Whether it marks each source and each target with its language's token."""
    return hasattr(tokenizer, "src_lang") and hasattr(tokenizer, "tgt_lang")


def find_special_tokens(tokenizer: Any, add_eos: bool, as_target: bool = False) -> SpecialTokens:
    text_ids = plain_ids(tokenizer, ["a"], as_target)[0]
    ids = (tokenizer(text_target="a") if as_target else tokenizer("a"))["input_ids"]
    start = find_ids(text_ids, ids)
    before, after = tuple(ids[:start]), tuple(ids[start + len(text_ids) :])
    if not add_eos:
        return SpecialTokens(before, after)
    eos_id = end_token(tokenizer)
    if eos_id is None:
        raise ModelError("The tokenizer has no EOS token to end inputs with. Set model.add_eos=false.")
    return SpecialTokens(before, after if after[-1:] == (eos_id,) else (*after, eos_id))


def find_ids(needle: list[int], ids: list[int], start: int = 0) -> int:
    """The first index, from `start` on, at which `needle` occurs in `ids`."""
    return next(i for i in range(start, len(ids)) if ids[i : i + len(needle)] == needle)
