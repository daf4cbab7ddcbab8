"""Reads and constrains answers without a model, for a tokenizer and its chat template."""

# ruff: noqa: RUF001

import json
import re
from types import SimpleNamespace

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from xpu_llm.runtime.constraints import Grammars
from xpu_llm.serving.decoding import text_in
from xpu_llm.serving.events import ToolCall
from xpu_llm.serving.model import ServedModel

EOS = "</s>"
_TOKEN = re.compile(
    r"<[|｜][^\s<>|｜]+[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]+\]|｜DSML｜"
    r"|</?(?:\w+:)?(?:think|tool_call|arg_key|arg_value)>"
)
ARGUMENTS = {
    "city": '  Oslo, "é" {a:1}\n<b>\\',
    "code": "12",
    "days": 2,
    "more": {"flags": [True, False], "unit": "C"},
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "code": {"type": "string", "description": "Its code.", "pattern": r"^\d+$"},
        "days": {"type": "integer", "description": "How many.", "maximum": 9},
        "more": {"type": "object", "description": "The rest.", "$ref": "#/$defs/More"},
    },
    "required": ["city"],
    "$defs": {
        "More": {
            "properties": {
                "flags": {"type": "array", "items": {"type": "boolean"}},
                "unit": {"enum": ["C", "F"]},
            }
        }
    },
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get", "description": "It.", "parameters": PARAMETERS},
    },
    {"type": "function", "function": {"name": "get_time"}},
]
QUESTION = {"role": "user", "content": "Well?"}


def byte_tokenizer(template, text="", has_tokens=True):
    """With a token for each byte, and for each marker of `template` and of `text`."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({each: i for i, each in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", EOS])
    for each in sorted(set(_TOKEN.findall(template + text))) if has_tokens else ():
        core.add_tokens([AddedToken(each, special=each.startswith(("<|", "[")), normalized=False)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, bos_token="<s>", eos_token=EOS
    )


def model_of(tokenizer, model_type="llama"):
    model = SimpleNamespace(config=SimpleNamespace(model_type=model_type))
    engine = SimpleNamespace(
        tokenizer=tokenizer, model=model, generates=True, longest=None, image_token=None
    )
    engine.grammars = Grammars(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    return ServedModel(engine, "tiny")


def tokens_of(model, answer):
    encode = model.engine.tokenizer.encode
    return encode(answer, add_special_tokens=False) if isinstance(answer, str) else answer


def read(model, prompt, answer, is_cut=False):
    """Its reasoning, its text, and its calls. `answer` is a text or its tokens."""
    decoder, events = prompt.decoder(), []
    for token in tokens_of(model, answer):
        events += [] if decoder.has_ended else decoder.feed(token)
    events += decoder.finish(is_cut)
    calls = [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, ToolCall)]
    return text_in(events, is_reasoning=True), text_in(events), calls


def matcher_of(model, prompt):
    """llguidance's own, as the engine makes it."""
    return model.engine.grammars.matcher(prompt.constraint)._inner


def allows(model, prompt, answer):
    matcher = matcher_of(model, prompt)
    for token in [*tokens_of(model, answer), model.engine.tokenizer.eos_token_id]:
        if not (matcher.compute_logit_bias()[token] and matcher.consume_token(token)):
            return False
    return True


def drawn(model, prompt, random):
    """The tokens of an answer that only the grammar guides. It leans to what ends things."""
    tokenizer, matcher, tokens = model.engine.tokenizer, matcher_of(model, prompt), []
    favoured = {*tokenizer.encode('"}],a1'), *tokenizer.added_tokens_decoder}
    while tokens[-1:] != [tokenizer.eos_token_id]:
        allowed = [i for i, each in enumerate(matcher.compute_logit_bias()) if each]
        weights = [100 if each in favoured else 1 for each in allowed]
        closer = tokenizer.encode(random.choice(["</parameter>", "</｜DSML｜parameter>"]))
        closes = random.random() < 0.2 and matcher.validate_tokens(closer) == len(closer)
        tokens += (more := closer if closes else random.choices(allowed, weights))
        assert all(map(matcher.consume_token, more)) and len(tokens) < 2000, matcher.get_error()
    return tokens[:-1]
