"""The bytes that a model's weights will take, found on a model without memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoModelForCausalLM

from xpu_llm_cli.options import KEEP_WEIGHTS

from ..checkpoints.contradictions import Expectations
from ..checkpoints.json_files import readable
from ..checkpoints.repository import Entries, Repository
from ..importers import hub, ipex_llm
from ..importers.gguf import check
from ..importers.gguf.header import Header
from ..importers.imported import skeleton
from ..kv import cache_name
from ..loading.config import METHOD, LowBitConfig
from ..loading.expert_split import Weights, packed_sizes
from ..loading.restoring import SavedCheckpoint
from ..models import MODEL_TYPES
from ..quant.convert import empty_weight, select
from ..quant.formats import CHOICES, FORMATS
from ..quant.recipe import Recipe
from .foreign_formats import foreign_format

if TYPE_CHECKING:
    from .model import ModelOptions

AS_STORED = "as stored"
_EVERY_FORMAT = {name: Recipe(name) for name in CHOICES} | {KEEP_WEIGHTS: Recipe(None)}


@dataclass(frozen=True)
class WeightSizes:
    empty: Any
    """The float model, on the meta device."""
    by_format: dict[str, Weights]
    kv_cache: str = "auto"
    """The one that the checkpoint asks for."""
    notes: list[str] = field(default_factory=list)

    def cache_name(self, asked: str, device: torch.device) -> str:
        asked = asked.lower()
        return cache_name(self.kv_cache if asked == "auto" else asked, device, 1)


def _sizes(model: Any, packed: Mapping[str, Any]) -> Weights:
    """With the `packed` weights in the place of the model's own of those names."""
    return Weights.of(model, {name: each.nbytes for name, each in packed.items()})


def _of_floats(model: Any, recipes: Mapping[str, Recipe]) -> WeightSizes:
    def converted(recipe: Recipe) -> Weights:
        targets = [] if recipe.low_bit is None else select(model, recipe, [])[0]
        return Weights.of(model, packed_sizes(targets))

    return WeightSizes(model, {name: converted(each) for name, each in recipes.items()})


def _of_ours(model: Any, quantization: Entries) -> WeightSizes:
    saved = SavedCheckpoint(LowBitConfig(**quantization.values), [quantization.file])
    restored = skeleton(None, model.config, type(model)).to(model.dtype)
    saved.match(restored, Expectations(restored, saved.files))
    packed = {name: restored.get_parameter(name) for name in saved.prepare(restored, "auto")}
    return WeightSizes(model, {AS_STORED: _sizes(model, packed)}, saved.settings.kv_cache)


def _of_foreign(model: Any, repository: Repository) -> WeightSizes:
    quantization, packed = repository.quantization(), dict[str, Any]()
    if quantization is not None:
        # It refuses what would not load.
        hub.layout_of(quantization)
    for target in select(model, Recipe("sym_int4"), [])[0]:
        if name := foreign_format(quantization, model, target):
            weight = empty_weight(
                target.module, target.attribute, FORMATS[name], "auto", model.device
            )
            packed |= dict.fromkeys(target.names, weight)
    note = "This is an estimate: only the weights themselves tell for sure which are quantized."
    return WeightSizes(model, {AS_STORED: _sizes(model, packed)}, notes=[note])


def _of_gguf(header: Header, dtype: torch.dtype | None) -> WeightSizes:
    found = check(header)
    model = found.model.to(dtype or found.model.dtype)
    sizes = {name: each.size(model.dtype) for name, each in found.parameters.items()}
    return WeightSizes(model, {AS_STORED: Weights.of(model, sizes)})


def empty_model(repository: Repository, trust_remote_code: bool) -> Any:
    is_bundled = repository.config.values.get("model_type") in MODEL_TYPES
    code = {"trust_remote_code": trust_remote_code and not is_bundled}
    with readable(repository.name, code) as arguments:
        return hub.without_weights(AutoModelForCausalLM, repository, arguments)


def weight_sizes(
    chosen: "ModelOptions", recipes: Mapping[str, Recipe] = _EVERY_FORMAT
) -> WeightSizes:
    """A float model has a size for each of the `recipes`, and a low-bit one only its own."""
    dtype = getattr(torch, chosen.dtype) if chosen.dtype else None
    if chosen.gguf:
        return _of_gguf(chosen.gguf.model.header(), dtype)
    repository = chosen.repository()
    model = empty_model(repository, chosen.trust_remote_code)
    model = model.to(dtype or model.config.dtype or model.dtype)
    quantization = repository.quantization()
    if quantization is not None and quantization.values["quant_method"] == METHOD:
        return _of_ours(model, quantization)
    if quantization is not None or ipex_llm.low_bit_of(repository):
        return _of_foreign(model, repository)
    return _of_floats(model, recipes)
