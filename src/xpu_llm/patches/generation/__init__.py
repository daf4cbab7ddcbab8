"""What a model that can generate gains."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ... import internals
from ...backends import get_backend
from ...mixins import Mixin
from ...settings import settings_of
from ..arguments import CACHE_ARGUMENTS, cache_of
from ..model import our_cache
from . import loop


class GeneratingModel(Mixin):
    device: Any

    @classmethod
    def specialize(cls, base: Any) -> dict[str, Any]:
        stock: Callable[..., Any] = base.generate

        @wraps(stock)
        def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            output = stock(self, *args, **kwargs)
            if self.device.type == "xpu":
                # Generation has read its tokens, so whatever the kernels found is known by now.
                get_backend(settings_of(self).backend, self.device).raise_pending()
            return output

        return {"generate": generate}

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
