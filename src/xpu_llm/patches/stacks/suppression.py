"""Whisper's processors search the vocabulary at each step, which costs more than its layers."""

from typing import Any

import torch
from torch import Tensor
from transformers import SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor

from ...mixins import Mixin


class _Suppress:
    def __init__(self, stock: SuppressTokensLogitsProcessor) -> None:
        self._stock = stock
        # An assistant shares it, and may have another vocabulary or device.
        self._hidden: dict[tuple[int, torch.device], Tensor] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if (key := (scores.shape[-1], scores.device)) not in self._hidden:
            self._hidden[key] = self._stock(input_ids, torch.zeros_like(scores[:1])).isinf()
        return scores.masked_fill(self._hidden[key], -torch.inf)


class _SuppressAtBegin:
    """Whisper goes on setting `begin_index` of the stock one."""

    def __init__(self, stock: SuppressTokensAtBeginLogitsProcessor) -> None:
        self._stock, self.set_begin_index = stock, stock.set_begin_index

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        is_first = input_ids.shape[-1] == self._stock.begin_index
        return self._stock(input_ids, scores) if is_first else scores


_QUICKER: dict[type, Any] = {
    SuppressTokensLogitsProcessor: _Suppress,
    SuppressTokensAtBeginLogitsProcessor: _SuppressAtBegin,
}


class QuickSuppression(Mixin):
    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        stock = super()._get_logits_processor(*args, **kwargs)  # type: ignore[misc]
        return type(stock)(_QUICKER.get(type(each), lambda same: same)(each) for each in stock)
