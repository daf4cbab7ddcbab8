"""How a BPE vocabulary cuts text into words before any merge. A file has only the rule's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each cuts the pieces that those before it have left."""
    prefers_whole_words: bool = False
    adds_bos: bool = False
    composes: bool = False
    """Whether text is normalized to NFC, even if the file does not say so."""
    is_byte_level: bool = True


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CONTRACTION = f"(?i:{_CONTRACTION})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_OTHERS, _SIGNS = r" ?[^\s\p{L}\p{N}]+", r" ?[\p{P}\p{S}]+[\r\n]*"
_BLANKS = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_BLANKS}"
_DIGIT, _THREE_DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
# llama.cpp leaves a number's first group on the text before it.
_TEXT_AND_THOUSANDS = rf"\G\P{{N}}*+{_THOUSANDS}"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?{_NUMBER}|{_OTHERS}|{_BLANKS}"
_PUNCTUATION = r"\p{P}$+<=>^~|"
_PHRASE = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_JAPANESE = r"[\u3040-\u30ff\u4e00-\u9fa5]+"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\x{20000}-\x{2ebef}\x{2f800}-\x{2fa1f}"
_WITHOUT_SPACES = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    r"\u4e00-\u9fff\ua9e0-\ua9ff\uaa60-\uaa7f\uac00-\ud7af\uf900-\ufaff\uff65-\uff9f]+"
)
_CASED_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{1df1e}]]"
)
_SIGNED_WORDS = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+|{_SIGNS}|{_LINES}"
)
_INDENTS = "|".join(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1))


def _caseless(
    number: str, word: str = r"\p{L}+", others: str = rf"{_OTHERS}[\r\n]*", blanks: str = _LINES
) -> str:
    return f"{_ANY_CONTRACTION}|{_LEAD}{word}|{number}|{others}|{blanks}"


def _cased(
    number: str, suffix: str = f"{_ANY_CONTRACTION}?", others: str = rf"{_OTHERS}[\r\n/]*"
) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return f"{words}|{number}|{others}|{_LINES}"


def _rule(*patterns: str, **options: bool) -> Splitting:
    return Splitting(patterns, **options)


_LLAMA3, _QWEN2, _O200K = _caseless(_THREE_DIGITS), _caseless(_DIGIT), _cased(_THREE_DIGITS)
_WHOLE = {"prefers_whole_words": True}
_RULES = {
    "default": _rule(f"[{_PUNCTUATION}]+", _GPT2, _NUMBER, "[0-9]{3}"),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": _rule(
        _GPT2
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _rule(_DIGIT, _GPT2),
    "falcon": _rule(f"[{_PUNCTUATION}`]+", _GPT2, "[0-9]{3}"),
    "bloom poro-chat gpt3-finnish": _rule(_PHRASE),
    "viking": _rule(_PHRASE, _DIGIT),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": _rule(
        _LLAMA3, **_WHOLE, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _rule(_LLAMA3),
    "glm4 glm5": _rule(_LLAMA3, **_WHOLE),
    "minicpm5": _rule(_THREE_DIGITS, _caseless(_NUMBER), **_WHOLE),
    "k2-horizon": _rule(_caseless(_THREE_DIGITS, r"[\p{L}\p{M}\u200c\u200d]+")),
    "jais-2": _rule(_caseless(_THREE_DIGITS, blanks=rf"\s*[\r\n]+|{_INDENTS}|\s{{1,2}}(?!\S)|\s")),
    "qwen2 deepseek-r1-qwen": _rule(_QWEN2, composes=True),
    "stablelm2 hunyuan solar-open kormo megrez f2llmv2 domyn-edge grok-2": _rule(_QWEN2),
    "bailingmoe bailingmoe2 llada-moe": _rule(_QWEN2),
    "laguna": _rule(r"\n+", _QWEN2),
    "qwen35": _rule(_caseless(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": _rule(_caseless(_DIGIT, others=_OTHERS)),
    "exaone-moe": _rule(_caseless(_DIGIT, r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*", rf"{_OTHERS}[\r\n/]?")),
    "kimi-k2": _rule(
        rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_ANY_CONTRACTION}?|{_THREE_DIGITS}"
        rf"|{_OTHERS}[\r\n]*|{_LINES}"
    ),
    "tekken pixtral": _rule(_cased(_DIGIT, ""), **_WHOLE, adds_bos=True),
    "tekken-num3": _rule(_cased(_THOUSANDS, ""), **_WHOLE, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": _rule(_O200K),
    "inkling2": _rule(_O200K, **_WHOLE),
    "tiny_aya cohere2moe": _rule(_TEXT_AND_THOUSANDS, _O200K),
    "flint": _rule(_THREE_DIGITS, _JAPANESE, _cased(_NUMBER, others=_SIGNS)),
    "youtu": _rule(
        r"[\u3131-\u318e\uac00-\ud7a3]+|[\u3105-\u312f]+|[\u2014\u2018\u2019\u201c\u201d\u2026"
        rf"\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a\uff1b]+|{_JAPANESE}",
        _cased(_DIGIT),
        **_WHOLE,
    ),
    "deepseek-coder": _rule(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT),
    "deepseek-llm": _rule(
        r"[\r\n]",
        rf"\s?{_CASED_LETTER}+",
        r"\s?[!-/:-~\u2018-\u201f\u3000-\u3002\uff01-\uff0f\uff1a-\uff5e]+",
        r"\s+\z",
        _ASIAN,
        _NUMBER,
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _rule(_THREE_DIGITS, _JAPANESE, _SIGNED_WORDS),
    "afmoe": _rule(_TEXT_AND_THOUSANDS, _WITHOUT_SPACES, _SIGNED_WORDS),
    "gemma4": _rule(r"\n+", adds_bos=True, is_byte_level=False),
    "sarvam-moe domyn-small": _rule(r"\n+", is_byte_level=False),
}
SPLITTINGS = {name: rule for names, rule in _RULES.items() for name in names.split()}
# Ollama's own converter writes "default", and its engine goes by the start of the architecture.
BY_ARCHITECTURE = {
    "gptoss": "gpt-4o",
    "gpt-oss": "gpt-4o",
    "llama4": "llama4",
    "mistral3": "tekken",
    "qwen35": "qwen35",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
}
