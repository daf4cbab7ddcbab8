"""`xpu-llm run`, which does what Ollama's does."""

import argparse

from . import chat, generate


def run(options: argparse.Namespace) -> int:
    if options.prompt is None and chat.is_typed():
        return chat.run(options)
    options.prompt, options.raw = "-" if options.prompt is None else options.prompt, False
    return generate.run(options)
