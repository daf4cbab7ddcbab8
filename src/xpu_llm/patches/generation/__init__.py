"""What a model that can generate gains."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ..backends import get_backend
from ..mixins import Mixin
from ..settings import settings_of
from .arguments import CACHE_ARGUMENTS, cache_of
from .model import our_cache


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
