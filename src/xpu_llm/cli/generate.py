"""`xpu-llm generate`."""

import argparse
import sys

from ..prompts import encode_text
from .answering import Answerer, system_messages
from .model import ModelOptions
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
    chosen, prompt = ModelOptions.of(options), _prompt(options.prompt)
    if options.raw and options.system is not None:
        raise ValueError("--system is for the chat template, so it does not go with --raw.")
    model, tokenizer = chosen.load_and_report()
    answerer = Answerer(model, tokenizer, options)
    if tokenizer.chat_template and not options.raw:
        messages = [*system_messages(options), {"role": "user", "content": prompt}]
        answerer.answer(answerer.rendered(messages))
    elif options.system is not None:
        raise ValueError(f"{options.model} has no chat template. Leave out --system.")
    else:
        if not options.raw:
            say("The model has no chat template, so it continues the prompt.")
        answerer.answer(encode_text(tokenizer, prompt, answerer.context), continues=True)
    if answerer.interrupted.is_set():
        raise KeyboardInterrupt
    return 0
