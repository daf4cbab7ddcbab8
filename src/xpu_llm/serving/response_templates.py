"""How a model marks its reasoning and tool calls, in the terms of Transformers' response parser."""

import re
from typing import Any

Template = dict[str, Any]

_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}


def _template(think: str, end_think: str, ends: list[str], call: dict[str, Any]) -> Template:
    return {
        # Of the prompt, only a last marker that opens the reasoning counts. The start of a turn
        # would be no anchor, since a fine-tune may have another chat template.
        "start_anchor_pattern": rf"\A.*?(?={re.escape(think)}\s*\Z|\Z)",
        "fields": {
            "reasoning_content": {"open": think, "close": end_think},
            "tool_calls": call | {"repeats": True},
            "content": {"close": ends},
        },
    }


def _qwen(**call: Any) -> Template:
    ends = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>"]
    return _template("<think>", "</think>", ends, call | {"close": "</tool_call>"})


# <tool_call>{"name": "f", "arguments": {"city": "Oslo"}}</tool_call>
_HERMES = _qwen(open="<tool_call>", content="json", transform={"function": "{content}"})
# <tool_call><function=f><parameter=city>Oslo</parameter></function></tool_call>, a part to a line.
_QWEN_XML = _qwen(
    open_pattern=r"<tool_call>\s*<function=(?P<name>[^\n>]+)>",
    content="xml-inline",
    # Any further space belongs to the value, which may be indented code.
    content_args={"tag_pattern": r"<parameter=(?P<key>[^\n>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    transform=_NAMED_CALL,
)
# <|tool_call>call:f{city:<|"|>Oslo<|"|>}<tool_call|>
_GEMMA = _template(
    "<|channel>thought",
    "<channel|>",
    ["<turn|>", "<eos>", "<|tool_response>"],
    {
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"string_delims": [['<|"|>'] * 2], "unquoted_keys": True},
        "transform": _NAMED_CALL,
    },
)
# By the start of a model type. The first that fits counts.
_BY_TYPE = {"qwen3_5": _QWEN_XML, "qwen3": _HERMES, "qwen2": _HERMES, "gemma4": _GEMMA}


def _starts_reasoning(tokenizer: Any) -> bool:
    """Whether the chat template opens the reasoning for the model, as DeepSeek-R1's does."""
    try:
        question = [{"role": "user", "content": "?"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    except Exception:
        # There is no template, or it has its own wishes. A request will be told.
        return False
    return prompt.rstrip().endswith("<think>")


def response_template_of(tokenizer: Any, model_type: str) -> Template | None:
    known = (template for start, template in _BY_TYPE.items() if model_type.startswith(start))
    template = getattr(tokenizer, "response_template", None) or next(known, None)
    return template or (_HERMES if _starts_reasoning(tokenizer) else None)
