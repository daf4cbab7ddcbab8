"""Loads what `xpu-llm serve` runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from textwrap import shorten
from typing import Any

import torch
import transformers
from transformers.distributed import DistributedConfig
from transformers.models.auto import modeling_auto
from transformers.utils import logging

from xpu_llm_cli.options import KEEP_WEIGHTS

from ..checkpoints.json_files import readable
from ..checkpoints.repository import Repository, local
from ..loading.auto import LowBitAuto
from ..parallel.launch import as_first_rank
from ..serving.engine import Engine, EngineOptions
from ..serving.engine_encoder import pooling_of
from .model import ModelOptions, context_of
from .sources import takes_pictures
from .terminal import say


class _Embedder(LowBitAuto):
    stock = transformers.AutoModel


def _pooling(chosen: ModelOptions) -> str | None:
    """None unless the model is made for embeddings."""
    if chosen.gguf:
        return None
    try:
        with readable(name := local(chosen.model), {}) as arguments:
            repository = Repository(name, arguments)
    except OSError:
        # Loading says why.
        return None
    kind, classes = map(repository.config.values.get, ["model_type", "architectures"])
    is_bare = classes == [modeling_auto.MODEL_MAPPING_NAMES.get(str(kind))]
    is_encoder = is_bare and kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return pooling_of(repository) or ("mean" if is_encoder else None)


def _embedder(chosen: ModelOptions) -> Any:
    """Its weights stay floats unless a format is named: they are small, and vectors get stored."""
    if threads := chosen.threads:
        torch.set_num_threads(threads)
    return _Embedder.from_pretrained(
        chosen.model,
        load_in_low_bit=None if chosen.low_bit == KEEP_WEIGHTS else chosen.low_bit,
        backend=chosen.backend,
        device_map=chosen.best_device(),
        trust_remote_code=chosen.trust_remote_code,
        dtype=getattr(torch, chosen.dtype) if chosen.dtype else "auto",
    )


def _seeing(chosen: ModelOptions, options: EngineOptions) -> ModelOptions:
    """With the model's tower, if it has one that can be used."""
    is_plain = options.tp * options.pp == 1 and not (options.adapters or chosen.gguf)
    if is_plain and takes_pictures(chosen.files):
        try:
            chosen.seeing(True).load_tokenizer()
            return chosen.seeing(True)
        except (ImportError, ValueError) as error:
            say(f"Images are off. {shorten(str(error), 300)}")
    return chosen.seeing(False)


def _engine(chosen: ModelOptions, options: EngineOptions) -> Engine:
    split = {}
    if options.tp * options.pp > 1:
        split["distributed_config"] = DistributedConfig(tp_size=options.tp, pp_size=options.pp)
    elif pooling := _pooling(chosen):
        return Engine(_embedder(chosen), chosen.load_tokenizer(), options, pooling=pooling)
    model, tokenizer = _seeing(chosen, options).load(**split)
    context_of(model.config, options.request_tokens, "--max-model-len")
    if not isinstance(processor := tokenizer, transformers.ProcessorMixin):
        return Engine(model, tokenizer, options)
    tokenizer = processor.tokenizer
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return Engine(model, tokenizer, options, processor)


def _follow(chosen: ModelOptions, options: EngineOptions) -> None:
    """On every rank but the first, whose requests it runs until that stops."""
    logging.disable_progress_bar()
    with _engine(chosen, options) as engine:
        engine.manager.join()


@contextmanager
def open_engine(chosen: ModelOptions, options: EngineOptions) -> Iterator[Engine]:
    """A running engine, with the model, its adapters, and the other ranks' processes."""
    with ExitStack() as stack:
        if (count := options.tp * options.pp) > 1:
            # A copy, without the files that it has opened.
            follow = partial(_follow, replace(chosen), options)
            stack.enter_context(as_first_rank(count, chosen.best_device(), follow))
        yield stack.enter_context(_engine(chosen, options))
