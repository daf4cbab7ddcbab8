"""What people from Ollama and llama.cpp type: our word for it, or advice."""

_SAME = {
    "--think=true": "--think",
    "--think=false": "--no-think",
    "--temp": "--temperature",
    "--ctx-size": "--max-model-len",
    "--n-predict": "--max-new-tokens",
    "--repetition-penalty": "--repeat-penalty",
    "--system-prompt": "--system",
}
_COMMANDS = {
    "pull": "A model on the Hub downloads at its first use, as in `xpu-llm run org/repo:Q4_K_M`. "
    "For one of Ollama's, run `ollama pull`, and use the same name here.",
    "rm": "`xpu-llm cache --clear MODEL` removes its quantized copies. For the model itself, use "
    "`hf cache rm` or `ollama rm`.",
    "show": "`xpu-llm fit MODEL` shows its sizes, and /show in a chat its settings.",
    "create": "`xpu-llm convert` saves a quantized model, and /save a chat with its settings.",
    **dict.fromkeys(
        ["ps", "stop"], "Nothing runs in the background: a model ends with its command."
    ),
}
_OPTIONS = {
    **dict.fromkeys(
        ["-m", "--model", "-hf", "-p", "--prompt"],
        "The model and the prompt follow the command, as in `xpu-llm run MODEL PROMPT`.",
    ),
    **dict.fromkeys(
        ["-ngl", "--gpu-layers", "--n-gpu-layers"],
        "All layers run on the GPU if there is one. See --device and --gpu-memory.",
    ),
    **dict.fromkeys(["-f", "--file"], "Redirect it, as in `xpu-llm run MODEL < FILE`."),
    "--verbose": "The speeds always follow an answer.",
    "--hidethinking": "Reasoning goes to stderr, and --no-think turns it off.",
}


def translated(words: list[str]) -> list[str]:
    end = words.index("--") if "--" in words else len(words)
    ours = ["list" if words[0] == "ls" else words[0]]
    for word in words[1:end]:
        name, sign, value = word.partition("=")
        ours.append(_SAME.get(word) or _SAME.get(name, name) + sign + value)
    return ours + words[max(end, 1) :]


def advice(words: list[str], complaint: str) -> str | None:
    """For `words` that did not parse."""
    if words[0] in _COMMANDS:
        return f"There is no command {words[0]}. {_COMMANDS[words[0]]}"
    # The parser takes -ngl for -n gl, and -hf for -h -f, and so complains of something else.
    named = (each for each in words if each in complaint.split() or each in ("-ngl", "-hf"))
    if word := next((each for each in named if each in _OPTIONS), None):
        return f"There is no option {word}. {_OPTIONS[word]}"
    return None
