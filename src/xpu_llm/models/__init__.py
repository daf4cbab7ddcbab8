"""Families whose remote code does not run on Transformers 5. Importing this registers them."""

from typing import Any

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
)

from .phi3small import Phi3SmallConfig, Phi3SmallForCausalLM, Phi3SmallModel
from .qwen import QWenConfig, QWenLMHeadModel, QWenModel
from .tokenization import Phi3SmallTokenizer, QWenTokenizer

__all__ = [
    "MODEL_TYPES",
    "Phi3SmallConfig",
    "Phi3SmallForCausalLM",
    "Phi3SmallModel",
    "Phi3SmallTokenizer",
    "QWenConfig",
    "QWenLMHeadModel",
    "QWenModel",
    "QWenTokenizer",
]

MODEL_TYPES = (QWenConfig.model_type, Phi3SmallConfig.model_type)


class _TokenizerKey(PreTrainedConfig):
    """No model's config. `AutoTokenizer` lets trusted remote code win over a tokenizer that is
    registered for the model's own config, and not over one that it knows by name alone."""


def _register(config: Any, decoder: type, causal_lm: type, tokenizer: type) -> None:
    AutoConfig.register(config.model_type, config, exist_ok=True)
    AutoModel.register(config, decoder, exist_ok=True)
    AutoModelForCausalLM.register(config, causal_lm, exist_ok=True)
    AutoTokenizer.register(_TokenizerKey, tokenizer, exist_ok=True)


_register(QWenConfig, QWenModel, QWenLMHeadModel, QWenTokenizer)
_register(Phi3SmallConfig, Phi3SmallModel, Phi3SmallForCausalLM, Phi3SmallTokenizer)
