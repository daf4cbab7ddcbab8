"""The tokens that end generation. A file names few of them, so llama.cpp goes by their text."""

from collections.abc import Container

_ENDINGS = """
    </s> <eos> <EOT> _<EOT> [EOT] [EOS] [e~[ <end_of_turn> <end_of_utterance> <turn|> <|end|>
    <|endoftext|> <|end_of_text|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <|ifm|im_end|> <|return|>
    <|call|> <|calls|> <|flush|> <|tool_response> <\uff5cend\u2581of\u2581sentence\uff5c>
    """
_ENDINGS_BY_PRE = {"flint": ["<|user|>", "<|observation|>"]}
# An infill's markers. Their texts count only where the file gives no id for the role.
INFILL_MARKERS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> \u2581<PRE> <|code_prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> \u2581<SUF> <|code_suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> \u2581<MID> <|code_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_WITH_HTML_TAGS = ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="')


def false_endings(vocabulary: Container[str]) -> set[str]:
    """These end nothing in this vocabulary, even if the file gives them such a role."""

    def has(*texts: str) -> bool:
        return any(text in vocabulary for text in texts)

    # In the Harmony format, <|end|> only closes one channel of an answer.
    is_harmony = has("<|call|>", "<|calls|>") and has("<|return|>", "<|flush|>")
    return {*["<|end|>"] * is_harmony, *["</s>"] * has(*_WITH_HTML_TAGS)}


def ending_texts(vocabulary: Container[str], pre: str) -> set[str]:
    texts = [*_ENDINGS.split(), *_ENDINGS_BY_PRE.get(pre, [])]
    return {text for text in texts if text in vocabulary} - false_endings(vocabulary)
