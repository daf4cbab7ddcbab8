"""Transformers' own paged attention, for a model that is not wholly fused."""

from contextlib import ExitStack
from typing import Any

from ... import internals
from ...errors import warn_slow_path
from ...internals import batching as stock
from ...kv.memory import layer_width
from ...kv.paged import LARGEST_ALLOCATION
from ...mixins import original_class
from ...runtime.ropes import steady_lengths
from ...runtime.runner import CHUNK_TOKENS, Runner
from ...runtime.sizing import affordable_pages
from ..decoder import FusedDecoder
from .admission import CheckedQueue, context_length

# Transformers zeroes all of its cache, and a mask as wide, before the first request.
_MOST_TOKENS = 1 << 15
# It adds two for padding, and rounds up for each kind of layer.
_SPARE_PAGES = 4


def _is_served(model: Any) -> bool:
    text = model.config.get_text_config()
    return (
        internals.uses_attention_interface(model)
        and not original_class(model).__module__.startswith("xpu_llm.")
        and set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and not getattr(text, "num_kv_shared_layers", 0)
        # Transformers' paged attention leaves a soft cap out, without an error.
        and not getattr(text, "attn_logit_softcapping", None)
    )


def _page_count(model: Any, config: Any) -> int:
    text = model.config.get_text_config()
    size = text.num_hidden_layers * layer_width(text) * model.dtype.itemsize
    most = min(_MOST_TOKENS, LARGEST_ALLOCATION // size - _SPARE_PAGES * config.page_size)
    return max(min(affordable_pages({model.device: size}, config), most // config.page_size), 1)


class FallbackManager(stock.Manager):
    def __init__(self, model: Any, generation_config: Any, config: Any, hints: Any) -> None:
        """`config` is ours to change."""
        if not _is_served(model):
            raise ValueError(
                f"Transformers' paged attention cannot run this {model.config.model_type} model, "
                "and it is not wholly fused: explain(model) says why. Use generate() on a padded "
                "batch."
            )
        warn_slow_path(
            "batching on Transformers' slower paged attention, with a float cache, because the "
            "model is not wholly fused. explain(model) says why."
        )
        config.max_batch_tokens = config.max_batch_tokens or CHUNK_TOKENS
        if config.num_blocks is None and config.num_sectors is None:
            config.num_blocks = _page_count(model, config)
        self._text_config = model.config.get_text_config(decoder=True)
        self._decoders = [each for each in model.modules() if isinstance(each, FusedDecoder)]
        self._our_attention: str | None = None
        try:
            super().__init__(model, generation_config, config, hints)
            self.input_queue = CheckedQueue(self)
            self.batch_processor = self._get_batch_processor()
        except BaseException:
            self._restore_attention()
            raise

    def suits(self, runner: Runner | None) -> bool:
        return runner is None

    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = True) -> None:
        name = internals.attention_name(self._text_config) or ""
        self._our_attention = self._our_attention or name
        if name.startswith("xpu_llm_"):
            internals.set_attention_name(self._text_config, "sdpa")
        super().switch_to_cb_friendly_attn(model, auto_switch_to_flash)

    def _restore_attention(self) -> None:
        if self._our_attention:
            internals.set_attention_name(self._text_config, self._our_attention)
        self._our_attention = None

    def start(self) -> None:
        self.switch_to_cb_friendly_attn(self.model, False)
        super().start()

    def stop(self, *args: Any, **kwargs: Any) -> None:
        super().stop(*args, **kwargs)
        self._restore_attention()

    def destroy(self) -> None:
        super().destroy()
        self._restore_attention()

    def _on_eager_path(self) -> ExitStack:
        """Without a second warning, which would blame the cache."""
        stack = ExitStack()
        for decoder in self._decoders:
            stack.enter_context(decoder.fusion.bypassed())
        return stack

    def _get_batch_processor(self) -> Any:
        with self._on_eager_path():
            processor = super()._get_batch_processor()
        # One longer request would change the rope of all the others, or fail their step.
        limits = list(filter(None, [*steady_lengths(self.model), context_length(self.model)]))
        if limits:
            cache = processor.cache
            cache.max_single_request_tokens = min(cache.max_single_request_tokens, *limits)
            # Or a model whose layers all slide would count only its window against the limit.
            cache.read_cache_limit = None
        return processor

    def _generation_step(self) -> None:
        with self._on_eager_path():
            super()._generation_step()
