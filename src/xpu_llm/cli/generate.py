"""`xpu-llm generate`."""

import argparse
import sys

from ..prompts import encode_text
from .answer_settings import AnswerSettings
from .answering import Answerer
from .model import ModelOptions
from .pictures import checked_path
from .prompting import Prompt, question
from .terminal import say
from .text import read_stdin, typed


def _prompt(given: str) -> str:
    """Text from a pipe or a file comes first, and then the question about it."""
    if given == "-":
        prompt = read_stdin().removesuffix("\n")
    else:
        prompt = typed(given, "PROMPT")
        if sys.stdin and not sys.stdin.isatty() and (piped := read_stdin()).strip():
            prompt = "\n\n".join(filter(None, [piped.removesuffix("\n"), prompt]))
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give some text.")
    return prompt


def run(options: argparse.Namespace) -> int:
    settings, pictures = AnswerSettings.of(options), list(map(checked_path, options.image))
    given = {"--system": settings.system, "--think": settings.think, "--image": pictures or None}
    templated = next((name for name, value in given.items() if value is not None), None)
    if options.raw and templated:
        raise ValueError(f"{templated} is for the chat template, so it does not go with --raw.")
    chosen, text = ModelOptions.of(options).seeing(bool(pictures)), _prompt(options.prompt)
    answerer = Answerer(chosen, settings)
    if answerer.prompter.template and not options.raw:
        answerer.answer(answerer.rendered([question(text, pictures)]))
    elif templated:
        raise ValueError(f"{answerer.prompter.without_template} Leave out {templated}.")
    else:
        if not options.raw:
            say(f"{answerer.prompter.without_template} It continues the prompt.")
        ids = encode_text(answerer.prompter.tokenizer, text, answerer.context)
        answerer.answer(Prompt(ids), continues=True)
    if answerer.interrupted.is_set():
        raise KeyboardInterrupt
    return 0
