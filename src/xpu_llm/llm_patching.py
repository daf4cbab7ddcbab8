"""The one global patch, for scripts whose imports cannot be changed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import transformers

from . import transformers as ours
from .loading.request import current_request

_undo = ExitStack()


def _replace(owner: Any, name: str, value: Any) -> None:
    _undo.enter_context(mock.patch.object(owner, name, value))


def _redirect(stock: Any, load: Callable[..., Any]) -> None:
    """The method changes, and not the name, so that earlier imports of the class see it too."""
    original = stock.from_pretrained.__func__

    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is not stock or current_request() is not None:
            return original(cls, *args, **kwargs)
        return load(*args, **kwargs)

    _replace(stock, "from_pretrained", classmethod(from_pretrained))


def llm_patch(train: bool = False) -> None:
    """Have Transformers' Auto classes load as those of `xpu_llm.transformers` do.

    With `train`, PEFT also gets the helpers of `xpu_llm.transformers.qlora`.
    """
    if train:
        from .transformers import qlora

        for name in ("LoraConfig", "prepare_model_for_kbit_training"):
            _replace(qlora.peft, name, getattr(qlora, name))
    for name in ours.__all__:
        if name.startswith("AutoModel"):
            _redirect(getattr(transformers, name), getattr(ours, name).from_pretrained)
    _redirect(transformers.LlamaForCausalLM, ours.AutoModelForCausalLM.from_pretrained)


def llm_unpatch() -> None:
    """Undo `llm_patch`. Models that were loaded meanwhile stay optimized."""
    _undo.close()
