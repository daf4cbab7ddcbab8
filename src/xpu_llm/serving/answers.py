"""How an answer's tokens become its text."""

import re
from itertools import chain
from typing import Any

_THINK = "<think>"
_STARTS_REASONING = re.compile(rf"{_THINK}\s*\Z")


def decoded(tokenizer: Any, ids: list[int], after: list[int]) -> str:
    """The text that `ids` add to that of the tokens `after`."""
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return tokenizer.decode(after + ids, **options)[len(tokenizer.decode(after, **options)) :]


def stand_in_for(tokenizer: Any, prompt: list[int]) -> list[int]:
    """A token to decode a completion after: SentencePiece drops a text's first space.

    The prompt's own end will not always do, as it may be special, or a part of a character.
    """
    for token in chain(tokenizer.encode("a", add_special_tokens=False), reversed(prompt)):
        if (text := decoded(tokenizer, [token], [])).strip() and "\ufffd" not in text:
            return [token]
    return []


def starts_reasoning(tokenizer: Any) -> bool:
    """Whether the chat template opens the reasoning for the model, as DeepSeek-R1's does."""
    try:
        question = [{"role": "user", "content": "?"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    except Exception:
        # There is no template, or it has its own wishes. A request will be told.
        return False
    return _STARTS_REASONING.search(prompt) is not None


def fitted(response_template: dict[str, Any], endings: list[str]) -> dict[str, Any]:
    """Transformers' guess at how to parse an answer, freed of its guess at the chat template.

    Its parser would read all of a prompt that lacks Qwen's markers as the start of the answer.
    """
    fields = response_template["fields"]
    reasoning, content = fields["reasoning_content"], fields["content"]
    if reasoning["open"] != _THINK:
        return response_template
    closes = "|".join([content["close_pattern"], *(rf"\s*{re.escape(each)}" for each in endings)])
    return {
        "defaults": response_template["defaults"],
        "start_anchor_pattern": rf"(?s)\A.*?(?={_STARTS_REASONING.pattern}|\Z)",
        "fields": fields
        | {
            "reasoning_content": reasoning | {"close": [reasoning["close"], *endings]},
            "content": content | {"close_pattern": closes},
        },
    }
