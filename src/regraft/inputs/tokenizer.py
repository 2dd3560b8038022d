"""A text's own token ids, and the special tokens that a tokenizer adds around them."""

from typing import Any, NamedTuple

from regraft.core.errors import ModelError


class SpecialTokens(NamedTuple):
    """The special tokens around a text."""

    before: tuple[int, ...]
    after: tuple[int, ...]


def well_formed(text: str) -> str:
    """Half an emoji, left by cutting UTF-16 text, is valid JSON but not Unicode, and tokenizers refuse it."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """The texts' own tokens: nothing added and nothing cut."""
    if not texts:
        return []
    texts = [well_formed(text) for text in texts]
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    ids: list[list[int]] = encoded["input_ids"]
    return ids


def end_token(tokenizer: Any) -> int | None:
    """The EOS, or the separator in a vocabulary such as BERT's, where that ends a text."""
    found: int | None = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return found


def find_special_tokens(tokenizer: Any, add_eos: bool) -> SpecialTokens:
    bare, whole = plain_ids(tokenizer, ["a"])[0], tokenizer("a")["input_ids"]
    start = next(i for i in range(len(whole)) if whole[i : i + len(bare)] == bare)
    before, after = tuple(whole[:start]), tuple(whole[start + len(bare) :])
    if not add_eos:
        return SpecialTokens(before, after)
    end = end_token(tokenizer)
    if end is None:
        raise ModelError("The tokenizer has no EOS token to end inputs with. Set model.add_eos=false.")
    return SpecialTokens(before, after if after[-1:] == (end,) else (*after, end))
