"""Knows when nobody can see the states of padding, so that the layers may skip it.

Any other caller may read them: ColBERT does so with its masked tokens, as does unmasked pooling.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ... import internals
from ...mixins import Mixin, extend
from ..building import is_trusted
from ..guards import has_own_forward

_classifier: ContextVar[nn.Module | None] = ContextVar("classifier", default=None)


class Classifier(Mixin, nn.Module):
    """Around layers like BERT's, its head reads only each sequence's first token."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        token = _classifier.set(self)
        try:
            return super().forward(*args, **kwargs)
        finally:
            _classifier.reset(token)


def mark_classifier(model: nn.Module) -> None:
    if type(model).__name__.endswith("ForSequenceClassification"):
        extend(model, Classifier)


def is_padding_unseen(holder: nn.Module) -> bool:
    model = _classifier.get()
    if model is None or not is_trusted(model) or internals.recorded_outputs():
        return False
    inner = {*model.modules()} - {model}
    return holder in inner and all(
        is_trusted(module)
        and not has_own_forward(module, hub_kernels=False)
        and not any(internals.forward_hooks_of(module))
        for module in inner - {*holder.modules()} | {holder}
    )
