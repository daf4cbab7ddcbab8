"""`xpu-llm generate`."""

import argparse
import sys

from .answering import Answerer, opening
from .model import ModelOptions
from .terminal import say
from .text import decoded, typed


def _prompt(given: str) -> str:
    if given == "-":
        prompt = decoded(sys.stdin.buffer.read(), "The standard input").removesuffix("\n")
    else:
        prompt = typed(given, "PROMPT")
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give some text.")
    return prompt


def run(options: argparse.Namespace) -> int:
    chosen, prompt = ModelOptions.of(options), _prompt(options.prompt)
    if options.raw and options.system is not None:
        raise ValueError("--system is for the chat template, so it does not go with --raw.")
    model, tokenizer = chosen.load_aloud()
    answerer = Answerer(model, tokenizer, options)
    if tokenizer.chat_template and not options.raw:
        answerer.answer(answerer.rendered([*opening(options), {"role": "user", "content": prompt}]))
    elif options.system is not None:
        raise ValueError(f"{options.model} has no chat template. Leave out --system.")
    else:
        if not options.raw:
            say("The model has no chat template, so it continues the prompt.")
        answerer.answer(tokenizer(prompt, verbose=False).input_ids, continues=True)
    if answerer.interrupted.is_set():
        raise KeyboardInterrupt
    return 0
