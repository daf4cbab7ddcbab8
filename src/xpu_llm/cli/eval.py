"""`xpu-llm eval`."""

import argparse
import json
import math
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from xpu_llm_cli.commands import EVAL_WINDOW
from xpu_llm_cli.options import KEEP_WEIGHTS

from .model import ModelOptions, context_of
from .scoring import Scores, logits_of, predictions, score
from .terminal import progress, table
from .text import read_text


def _tokens(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _windows(tokenizer: Any, ids: list[int], size: int) -> list[Tensor]:
    """A model that expects a first token, such as Gemma, predicts badly without it."""
    start = [each for each in tokenizer("a").input_ids[:1] if each == tokenizer.bos_token_id]
    step = size - len(start)
    windows = [start + ids[first : first + step] for first in range(0, len(ids), step)]
    return [torch.tensor(each) for each in windows if len(each) > 1]


def _window_size(model: Any, asked: int | None) -> int:
    context = context_of(model.config, asked, "--window")
    return asked or min(EVAL_WINDOW, context or EVAL_WINDOW)


def _show(scores: Scores, size: int) -> None:
    rows = {"tokens": f"{scores.tokens:,}, in windows of {size:,}"}
    rows["perplexity"] = f"{scores.perplexity:,.2f}"
    if scores.kl_divergence is not None:
        rows["KL divergence"] = f"{scores.kl_divergence:.4f}"
        rows["same top token"] = f"{scores.same_top_token:.1%}"
    print(table(rows.items()))


@torch.no_grad()
def run(options: argparse.Namespace) -> int:
    chosen, text = ModelOptions.of(options), read_text(options.text)
    too_short = f"{options.text} has no token to predict. Give a longer text, or more --tokens."
    if options.window == 1:
        raise ValueError("A window needs a token to read and one to predict. Raise --window.")
    if not text.strip():
        raise ValueError(too_short)
    if options.against:
        other = replace(chosen, model=options.against, low_bit=KEEP_WEIGHTS, kv_cache="normal")
        other.check()
    model, tokenizer = chosen.load_and_report()
    ids, size = _tokens(tokenizer, text), _window_size(model, options.window)
    if not (windows := _windows(tokenizer, ids[: options.tokens], size)):
        raise ValueError(too_short)
    exact = None
    if options.against:
        reference, its_tokenizer = other.load_and_report()
        sizes = {each.config.get_text_config().vocab_size for each in (model, reference)}
        if len(sizes) > 1 or _tokens(its_tokenizer, text) != ids:
            raise ValueError(
                f"{options.against} has other tokens than {options.model}. Give --against the "
                "model that it was made from."
            )
        context_of(reference.config, size, "--window")
        exact = predictions(logits_of(reference), windows)
    scores = score(progress(windows, "Scoring"), predictions(logits_of(model), windows), exact)
    if not math.isfinite(scores.perplexity + (scores.kl_divergence or 0)):
        raise ValueError("The predictions are not finite. Try --dtype float32.")
    if options.json:
        print(json.dumps({"model": options.model, "window": size} | asdict(scores), indent=2))
    else:
        _show(scores, size)
    return 0
