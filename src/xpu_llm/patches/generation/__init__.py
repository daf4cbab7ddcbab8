"""What a model that can generate gains."""

from functools import wraps
from typing import Any

from ... import internals
from ...backends import get_backend
from ...kv import SteppedCache
from ...mixins import Mixin
from ...settings import settings_of
from .. import batching
from ..arguments import CACHE_ARGUMENTS, cache_of
from ..model import our_cache
from . import loop


def _forget_repeated_prefix(ids: Any, arguments: dict[str, Any]) -> None:
    """Assisted decoding feeds the whole prompt, so a reused cache would hold its start twice."""
    cache, positions = cache_of(arguments), arguments.get("position_ids")
    is_whole = positions is not None and positions.shape[-1] == ids.shape[1]
    if isinstance(cache, SteppedCache) and is_whole and 0 < cache.get_seq_length() < ids.shape[1]:
        cache.crop(-cache.get_seq_length())


class GeneratingModel(Mixin):
    device: Any

    @classmethod
    def specialize(cls, base: Any) -> dict[str, Any]:
        # All keep their stock signature, which callers inspect.
        @wraps(base.generate)
        def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            output = base.generate(self, *args, **kwargs)
            if self.device.type == "xpu":
                # Generation has read its tokens, so whatever the kernels found is known by now.
                get_backend(settings_of(self).backend, self.device).raise_pending()
            return output

        @wraps(stock_assisted := getattr(base, internals.ASSISTED_DECODING))
        def assisted(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
            _forget_repeated_prefix(input_ids, kwargs)
            return stock_assisted(self, input_ids, *args, **kwargs)

        @wraps(base.generate_batch)
        def generate_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
            # `generate` hands on all of its arguments.
            is_for_generate = kwargs.get("cache_implementation") == "paged"
            if is_for_generate:
                batching.refuse_padding(kwargs.get("attention_mask"))
            outputs = base.generate_batch(self, *args, **kwargs)
            if is_for_generate:
                batching.raise_failures(outputs)
            return outputs

        return {
            "generate": generate,
            "generate_batch": generate_batch,
            internals.ASSISTED_DECODING: assisted,
        }

    def init_continuous_batching(
        self,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:
        """The manager behind `generate_batch`, which runs its steps on the fused tier."""
        return batching.manager_for(
            self, generation_config, continuous_batching_config, workload_hints
        )

    def _sample(
        self,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        common = input_ids, logits_processor, stopping_criteria, generation_config
        stock = super()._sample  # type: ignore[misc]
        is_own_loop = stock.__func__ is not internals.STOCK_SAMPLE
        if synced_gpus or is_own_loop or not loop.is_served(self, generation_config, model_kwargs):
            return stock(*common, synced_gpus=synced_gpus, streamer=streamer, **model_kwargs)
        return loop.decode(self, *common, streamer, model_kwargs)

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_users = cache_of(model_kwargs) is not None
        stock = super()._prepare_cache_for_generation  # type: ignore[misc]
        result = stock(generation_config, model_kwargs, *args, **kwargs)
        batch = kwargs["batch_size"] if "batch_size" in kwargs else args[1]
        sequences = batch * max(generation_config.num_beams, generation_config.num_return_sequences)
        for name in CACHE_ARGUMENTS:
            if not is_users and name in model_kwargs:
                model_kwargs[name] = our_cache(self, model_kwargs[name], self.device, sequences)
        return result
