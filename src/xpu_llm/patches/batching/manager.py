"""Transformers' manager of requests, for a model that is wholly fused."""

from dataclasses import replace
from typing import Any

import torch

from ...errors import choose, warn_slow_path
from ...internals import batching as stock
from ...kv import cache_name
from ...kv.paged import PagePool
from ...runtime.packed import runner_of, sample_pages
from ...runtime.runner import CHUNK_TOKENS, Runner
from ...runtime.sizing import page_count
from ...settings import settings_of
from .admission import CheckedQueue, context_length
from .blocks import PagedCache
from .processor import FusedProcessor, layout_of

# These save the Python between a stock model's kernels, and a plan has none.
_UNUSED = {
    "use_cuda_graph": False,
    "use_async_batching": False,
    "varlen_compile_config": None,
    "decode_compile_config": None,
    "default_compile_level": 0,
    "max_blocks_per_request": 0,
}


class FusedManager(stock.Manager):
    batch_processor: FusedProcessor | None

    def __init__(
        self, model: Any, runner: Runner, generation_config: Any, config: Any, hints: Any
    ) -> None:
        """`config` is ours to change."""
        if config.cpu_offload_space != 0:
            warn_slow_path(
                "cpu_offload_space is ignored: a request that has to give up its pages is computed "
                "again. Raise num_blocks to avoid that."
            )
        vars(config).update(_UNUSED, cpu_offload_space=0)
        config.max_batch_tokens = config.max_batch_tokens or CHUNK_TOKENS
        config.scheduler_type = choose("scheduler_type", config.scheduler_type, stock.SCHEDULERS)
        super().__init__(model, generation_config, config, hints)
        self.input_queue = CheckedQueue(self)
        self._memory_share = config.max_memory_percent
        self._layout = layout_of(runner)
        # Here, so that an error reaches the caller and not only the log of another thread.
        self.batch_processor = self._new_processor(runner)

    def suits(self, runner: Runner | None) -> bool:
        return layout_of(runner) == self._layout

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """The plan has its own attention, so the model stays as it is."""

    @torch.no_grad()
    def _get_batch_processor(self) -> FusedProcessor:
        if self.batch_processor is not None:
            self.batch_processor.reset()
            return self.batch_processor
        runner = runner_of(self.model)
        if runner is None:
            raise RuntimeError("The model has left the fused tier. Make a new manager.")
        self._layout = layout_of(runner)
        return self._new_processor(runner)

    def _new_cache(self, runner: Runner) -> PagedCache:
        config, positions = self.continuous_batching_config, context_length(self.model)
        choice = settings_of(self.model).kv_cache
        name = cache_name(choice, runner.like.device, config.max_requests_per_batch)
        samples = sample_pages(runner, name, self.model.config.vocab_size, positions)
        # Transformers has put its own default in place of a missing share.
        count = page_count(samples, replace(config, max_memory_percent=self._memory_share))
        # Every rank schedules for itself, and must come to the same batches.
        agreed = self.distributed_helper.tp_all_reduce_min(torch.tensor(count), on_cpu=True)
        config.num_blocks = config.num_sectors = int(agreed)
        return PagedCache(PagePool(samples, int(agreed), config.page_size), config, positions)

    def _new_processor(self, runner: Runner) -> FusedProcessor:
        config, cache = self.continuous_batching_config, self._new_cache(runner)
        scheduler = stock.SCHEDULERS[config.scheduler_type]
        return FusedProcessor(
            self.model,
            runner,
            cache=cache,
            scheduler=scheduler(cache, config.safety_margin, config.max_requests_per_batch),
            generation_config=self.generation_config,
            continuous_batching_config=config,
            logit_processor=self.logit_processor,
            input_queue=self.input_queue if self.is_tp_driver else None,
            cancel_queue=self.cancel_queue if self.is_tp_driver else None,
            output_router=self.output_router,
            background_thread_status=self.background_thread_status,
            model_device=runner.like.device,
            model_dtype=runner.like.dtype,
            distributed_helper=self.distributed_helper,
        )
