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
from ..runtime.request import Request, process
from ..runtime.sampler import Sampler
from ..settings import settings_of
from . import Limits
from .generation_config import check_generation_config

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


class BatchRunner(stock.SerialRunner):
    def __init__(self, model: Any, tokenizer: Any, send: Any, config: Any) -> None:
        super().__init__(model, tokenizer, send)
        self.active_requests: dict[int, bool] = {}
        """Whether each streams."""
        self._endings = model.generation_config.eos_token_id or ()
        self.manager = model.init_continuous_batching(continuous_batching_config=config)
        self._scheduler = self.manager.scheduler
        self.manager.start()
        threading.Thread(target=self._send_outputs, name="outputs", daemon=True).start()

    def generate(self, request: int, inputs: Any, settings: dict[str, Any], stream: bool) -> None:
        ids, sampling = list(inputs["input_ids"]), settings["sampling"]
        limit, processors = settings["max_new_tokens"], sampling.all_processors
        self.count_tokens(prompt=len(ids))
        self.active_requests[request] = stream
        # Always streamed, for the count of tokens in the log.
        asked = Request(str(request), ids, limit, self._endings, sampling, processors, streams=True)
        self.manager.submit([asked])

    def cancel(self, request: int) -> None:
        self.active_requests.pop(request, None)
        self.manager.cancel_request(str(request))

    def state(self) -> tuple[int, int, str]:
        scheduler, pager = self._scheduler, self._scheduler.pager
        cache = f", KV cache: {pager.used / pager.count:.1%} used"
        return len(scheduler.running), len(scheduler.waiting), cache

    def _send_outputs(self) -> None:
        for first in self.manager:
            # All that are ready go in one message, which costs much more than a token in it.
            outputs = [first, *iter(partial(self.manager.get_result, timeout=0), None)]
            requests, tokens, finished = [], [], []
            for output in outputs:
                request, answer = int(output.request_id), output.generated_tokens
                if (streams := self.active_requests.get(request)) is None:
                    continue
                if streams and not output.error:
                    requests.append(request)
                    tokens.append(answer[-1])
                if output.is_finished():
                    self.active_requests.pop(request, None)
                    whole = None if streams else answer
                    finished.append(
                        (request, RuntimeError(output.error) if output.error else whole)
                    )
            self.count_tokens(generated=len(outputs))
            if requests or finished:
                self.send_results(requests, tokens, finished)
        if error := self.manager.fatal_error:
            self.send_results([], [], [(None, stock.EngineDeadError(f"Batching failed: {error}"))])


class SerialRunner(stock.SerialRunner):
    def generate(self, request: int, inputs: Any, settings: dict[str, Any], stream: bool) -> None:
        sampling, backend = settings["sampling"], settings_of(self.model).backend

        def choose(ids: Tensor, scores: Tensor) -> Tensor:
            """Leaves `generate`, which is greedy, only the token that the sampler chose."""
            process(scores[0], sampling.all_processors, tokens := ids[0].tolist())
            sampler = Sampler(backend, scores, [sampling], [(tokens, prompt_length)])
            sampler.draw(scores)
            (token,) = sampler.read()
            if token < 0:
                raise RuntimeError("The logits have NaN, or the options allow no token.")
            scores.fill_(-torch.inf)[0, token] = 0
            return scores

        prompt_length = len(inputs["input_ids"])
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
            runner = BatchRunner(model, tokenizer, send, config)
            room = runner.manager.scheduler.longest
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
