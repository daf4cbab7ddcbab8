"""The tokens that end generation. A file names few of them, so llama.cpp goes by their text."""

from collections.abc import Container

_ENDINGS = """
    </s> <eos> <EOT> _<EOT> [EOT] [EOS] [e~[ <end_of_turn> <end_of_utterance> <turn|> <|end|>
    <|endoftext|> <|end_of_text|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <|ifm|im_end|> <|return|>
    <|call|> <|calls|> <|flush|> <|tool_response> <\uff5cend\u2581of\u2581sentence\uff5c>
    """
# These end an infill. Their texts count only where the file gives no id for the role.
INFILL_ENDINGS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}


def ending_texts(vocabulary: Container[str]) -> set[str]:
    found = {text for text in _ENDINGS.split() if text in vocabulary}
    # In the Harmony format, it only closes one channel of an answer.
    if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
        found.discard("<|end|>")
    # In these vocabularies, it is HTML's tag.
    if "<|tool_response>" in found or "<|plamo:eos|>" in vocabulary:
        found.discard("</s>")
    return found
