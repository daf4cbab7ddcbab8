"""The model's process: loads the model, and runs requests in a batch if it can."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig

from ..errors import BackendUnavailableError, warn_slow_path
from ..explain import explain
from ..internals import serving as stock
from ..prompts import ending_ids
from . import Limits
from .generation_config import check_generation_config
from .sampling import Sampling

# Requests share a prefix by whole pages, and a page this small costs the kernels nothing.
_PAGE_TOKENS = 64


@dataclass(frozen=True)
class Facts:
    """What the process that speaks HTTP knows of the model."""

    tokenizer: Any
    generation_config: Any
    endings: list[int]
    model_type: str
    vocabulary: int
    longest: int | None
    """In tokens, for a prompt and its answer together."""
    limited_by: str
    summary: str


class BatchRunner(stock.BatchRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        stock.add_logits_processor(self.manager, self._choose, "sampling", Sampling)

    def _build_continuous_batching_kwargs(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def _choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        for row, state in zip(scores, stock.states_with_scores(self.manager), strict=True):
            tokens = state.initial_tokens + state.generated_tokens
            state.logit_processor_kwargs["sampling"].apply(row, tokens)
        return scores


class SerialRunner(stock.SerialRunner):
    def generate(self, request: int, inputs: Any, settings: dict[str, Any], stream: bool) -> None:
        def choose(ids: Tensor, scores: Tensor) -> Tensor:
            settings["sampling"].apply(scores[0], ids[0].tolist())
            return scores

        ids = torch.tensor([inputs["input_ids"]])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        options = {"max_new_tokens": settings["max_new_tokens"], "logits_processor": [choose]}
        super().generate(request, inputs, options, stream)


@dataclass(frozen=True)
class Loader:
    """Goes to the model's process by pickle, and `load` with it."""

    load: Callable[[], tuple[Any, Any]]
    limits: Limits

    def load_config(self, name: str) -> tuple[None, None]:
        """These come with the `Facts`: Transformers cannot read all that we can."""
        return None, None

    def load_processor(self, name: str) -> None:
        return None

    def load_model_and_processor(self, name: str, on_progress: Any) -> tuple[Any, Any]:
        stock.omit_loading_tracebacks(OSError, ValueError, MemoryError, BackendUnavailableError)
        stock.use_runner(partial(self.start_runner, on_progress))
        # This process is ended by a signal, and Python would report tqdm's own lock as a leak.
        tqdm.set_lock(threading.RLock())
        model, tokenizer = self.load()
        if not stock.can_stream(tokenizer):
            raise ValueError(
                f"A {type(tokenizer).__name__} cannot stream. Name a fast one with --tokenizer."
            )
        return model, tokenizer

    def start_runner(
        self, report: Any, model: Any, tokenizer: Any, send: Any, _: Any, longest: int | None
    ) -> Any:
        limits, explanation, defaults = self.limits, explain(model), model.generation_config
        endings = ending_ids(model, tokenizer)
        ids = {"eos_token_id": endings or None, "pad_token_id": defaults.pad_token_id}
        if limits.ignores_generation_config:
            defaults = GenerationConfig(**ids)
        check_generation_config(defaults)
        # Each request's `Sampling` does the rest.
        model.generation_config = GenerationConfig(do_sample=False, **ids)
        limited_by = "--max-model-len" if limits.request_tokens else "the model"
        if limits.batches and explanation.fused:
            pages = limits.cache_tokens and -(-limits.cache_tokens // _PAGE_TOKENS)
            config = ContinuousBatchingConfig(
                page_size=_PAGE_TOKENS, num_blocks=pages, max_batch_tokens=limits.step_tokens
            )
            runner = BatchRunner(model, tokenizer, send, config, longest)
            room = stock.longest_request(runner.manager)
            if longest is None or room < longest:
                longest, limited_by = room, "--cache-tokens"
            manner = "continuous"
        else:
            if limits.batches:
                warn_slow_path("serving one request at a time: the model is not wholly fused.")
            runner, manner = SerialRunner(model, tokenizer, send), "none: one request at a time"
        summary = (
            f"{explanation}\nbatching  {manner}\ncontext   {longest or 'any number of'} tokens"
        )
        vocabulary = model.config.get_text_config().vocab_size
        kind = model.config.model_type
        facts = Facts(tokenizer, defaults, endings, kind, vocabulary, longest, limited_by, summary)
        report({"facts": facts})
        return runner
