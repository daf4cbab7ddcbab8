"""Refuses a text that cannot fit the context, before a tokenizer spends gigabytes on it."""

from typing import Any

_SLICE = 1 << 14
# More than the tokens that a cut between two slices can add, unless it is in an added token.
_CUT_TOKENS = 64
# Below this many characters for each token of context, counting first would save nothing.
_CHARACTERS = 8


class PromptTooLongError(ValueError):
    pass


def check_length(tokenizer: Any, text: str, context: int | None) -> None:
    """A text that passes may still be somewhat too long, which its exact tokens will show."""
    if context is None or len(text) <= max(_SLICE, _CHARACTERS * context):
        return
    added = (len(each.content.encode()) for each in tokenizer.added_tokens_decoder.values())
    count, cut_tokens = 0, _CUT_TOKENS + max(added, default=0)
    for first in range(0, len(text), _SLICE):
        count += len(tokenizer(text[first : first + _SLICE], verbose=False).input_ids) - cut_tokens
        if count > context:
            raise PromptTooLongError(
                f"The prompt is too long: its {len(text):,} characters are more than the "
                f"{context:,} tokens that the context holds. Shorten the prompt."
            )


def encode_text(tokenizer: Any, text: str, context: int | None) -> list[int]:
    """For a prompt without a template. Its writer sets the structure, so special tokens count."""
    check_length(tokenizer, text, context)
    return tokenizer(text, verbose=False).input_ids
