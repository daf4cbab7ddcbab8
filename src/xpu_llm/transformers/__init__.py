"""Stands in for `ipex_llm.transformers`. docs/migrating.md lists what differs."""

import os
from typing import Any

import transformers

from ..loading import auto
from ..loading.importing import model_of
from ..mixins import extend
from ..parallel.ranks import init_pipeline_parallel
from .arguments import translated
from .timing import TimedModel

__all__ = [
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForMaskedLM",
    "AutoModelForMultipleChoice",
    "AutoModelForNextSentencePrediction",
    "AutoModelForQuestionAnswering",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForTokenClassification",
    "Qwen2VLForConditionalGeneration",
    "init_pipeline_parallel",
]


class IpexStyleModel(auto.LowBitAuto):
    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> Any:
        """As `xpu_llm.AutoModelForCausalLM.from_pretrained`, and docs/migrating.md."""
        # Transformers refuses it for a model with several configs, such as Qwen2-VL.
        use_cache = kwargs.pop("use_cache", None)
        result = super().from_pretrained(pretrained_model_name_or_path, *args, **translated(kwargs))
        model = model_of(result)
        if use_cache is not None:
            model.config.get_text_config().use_cache = use_cache
            if model.can_generate():
                model.generation_config.use_cache = use_cache
        if (kwargs.get("pipeline_parallel_stages") or 1) > 1 and model.can_generate():
            extend(model, TimedModel)
        return result


class AutoModelForCausalLM(IpexStyleModel, auto.AutoModelForCausalLM):
    @classmethod
    def from_gguf(  # type: ignore[override]
        cls,
        fpath: str | os.PathLike[str],
        optimize_model: bool = True,
        cpu_embedding: bool = False,
        low_bit: str | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """`low_bit` has no effect: the kernels read the file's own formats, which loses nothing."""
        options = {"optimize_llm": optimize_model, "cpu_embedding": cpu_embedding}
        return super().from_gguf(fpath, **options | translated(kwargs))


class AutoModel(IpexStyleModel):
    stock = transformers.AutoModel


class AutoModelForImageTextToText(IpexStyleModel):
    stock = transformers.AutoModelForImageTextToText


class Qwen2VLForConditionalGeneration(AutoModelForImageTextToText):
    pass


class AutoModelForMaskedLM(IpexStyleModel):
    stock = transformers.AutoModelForMaskedLM


class AutoModelForMultipleChoice(IpexStyleModel):
    stock = transformers.AutoModelForMultipleChoice


class AutoModelForNextSentencePrediction(IpexStyleModel):
    stock = transformers.AutoModelForNextSentencePrediction


class AutoModelForQuestionAnswering(IpexStyleModel):
    stock = transformers.AutoModelForQuestionAnswering


class AutoModelForSeq2SeqLM(IpexStyleModel):
    stock = transformers.AutoModelForSeq2SeqLM


class AutoModelForSequenceClassification(IpexStyleModel):
    stock = transformers.AutoModelForSequenceClassification


class AutoModelForSpeechSeq2Seq(IpexStyleModel):
    stock = transformers.AutoModelForSpeechSeq2Seq


class AutoModelForTokenClassification(IpexStyleModel):
    stock = transformers.AutoModelForTokenClassification
