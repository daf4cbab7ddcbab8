"""The times that ipex-llm's pipelines leave on a model."""

import math
import time
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from ..mixins import Mixin

_CRITERIA_POSITION = 3


class _Clock(StoppingCriteria):
    """It stops nothing. Unlike a streamer, a criterion also works with beams."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times: dict[int, float] = {}
        """When each length was reached."""

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self.times[input_ids.shape[1]] = time.perf_counter()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class TimedModel(Mixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        clock, given = _Clock(), list(args)
        if len(given) > _CRITERIA_POSITION:
            own = given[_CRITERIA_POSITION]
            given[_CRITERIA_POSITION] = StoppingCriteriaList([*(own or ()), clock])
        elif kwargs.get("cache_implementation") != "paged":
            own = kwargs.get("stopping_criteria")
            kwargs["stopping_criteria"] = StoppingCriteriaList([*(own or ()), clock])
        output = super().generate(*given, **kwargs)  # type: ignore[misc]
        times = clock.times or {0: math.nan}
        first, last = min(times), max(times)
        rest = (times[last] - times[first]) / (last - first) if last > first else math.nan
        vars(self).update(first_token_time=times[first] - clock.start, rest_cost_mean=rest)
        return output
