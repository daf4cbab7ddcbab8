"""Optimizes a model that is in memory: all of it, or on any failure none of it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils import logging

from .. import internals
from ..backends import get_backend
from ..checkpoints.heads import untrained_note
from ..mixins import extend
from ..patches import give_own_config, patch
from ..patches.generation.drafting import DraftingModel
from ..patches.model import PatchedModel
from ..quant.calibration import Statistics
from ..quant.convert import (
    left_alone,
    module_names,
    pack,
    packed_weights,
    select,
    vocabulary_modules,
)
from ..quant.host_experts import HostExperts, device_parameters, routed_experts
from ..quant.mixtures import stacks_of
from ..quant.modules import CONVERTIBLE, PackedEmbedding, PackedModule, install, own_packed_weights
from ..quant.recipe import AUTO, matches
from ..settings import Record, Settings, record_of, set_record
from .optimized_model import MeasuredModel, OptimizedModel, OptimizedModule


@contextmanager
def restoring(model: nn.Module, *, always: bool = False) -> Iterator[None]:
    """Nothing here changes a tensor, so restoring classes and attributes restores the model.

    That happens after a failure, or `always`.
    """
    classes = {module: type(module) for module in model.modules()}
    readers = vars, internals.parameters_of, internals.buffers_of, internals.children_of
    saved = [(read(module), dict(read(module))) for module in classes for read in readers]

    def undo() -> None:
        for module, cls in classes.items():
            module.__class__ = cls
        for live, before in saved:
            live.clear()
            live.update(before)

    try:
        yield
    except BaseException:
        undo()
        raise
    if always:
        undo()


def _transformers_models(module: nn.Module) -> list[Any]:
    """The outermost ones: `module` may be a wrapper, such as PEFT's."""
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _transformers_models(child)]


def _check_against_earlier(model: nn.Module, settings: Settings) -> Settings:
    """Optimizing twice may change options, but not weights that have lost their precision."""
    record = record_of(model)
    if isinstance(model, PatchedModel) and not settings.optimize_llm:
        raise ValueError("This model is already patched. Load it again with optimize_llm=False.")
    if record is None or record.settings.low_bit is None:
        return settings
    if settings.low_bit not in (None, AUTO, record.settings.low_bit):
        raise ValueError(
            f"This model's weights are already {record.settings.low_bit}. Start from the float "
            f"model to get {settings.low_bit}."
        )
    if settings.mixed_precision and not record.settings.mixed_precision:
        raise ValueError("This model is already low-bit. mixed_precision needs the float model.")
    kept = dict.fromkeys(record.settings.modules_to_not_convert + settings.modules_to_not_convert)
    return replace(
        settings,
        low_bit=record.settings.low_bit,
        mixed_precision=record.settings.mixed_precision,
        modules_to_not_convert=list(kept),
    )


def _quantize(
    model: nn.Module,
    settings: Settings,
    statistics: Statistics,
    is_restored: bool,
    untrained: Collection[str],
) -> list[str]:
    if settings.low_bit is None:
        return []
    keep = settings.modules_to_not_convert
    targets, notes = select(model, settings.recipe, keep, statistics.formats)
    targets = [target for target in targets if not all(name in untrained for name in target.names)]
    if is_restored and targets:
        notes.append(left_alone("saved as floats", [target.name for target in targets]))
        targets = []
    for target in logging.tqdm(targets, desc="Quantizing weights", delay=1):
        weight = getattr(target.module, target.attribute)
        if weight.is_meta:
            raise ValueError(
                f"{target.name} has no data: it is offloaded, or was never loaded. Use "
                "xpu_llm.AutoModelForCausalLM.from_pretrained, which quantizes while loading."
            )
        packed = pack(target, weight, settings.backend, statistics.inputs(*target.names))
        for module in target.modules.values():
            install(module, packed, target.attribute)
    names = module_names(model)
    unused = [each for each in keep if not any(matches(name, [each]) for name in names)]
    return notes + [f"modules_to_not_convert: no module is called {each!r}" for each in unused]


def _adopt_packed_weights(model: nn.Module, backend: str) -> None:
    """Reach the modules that got a packed weight by being tied, or had one for another backend."""
    renewed: dict[int, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in own_packed_weights(module).items():
            is_matrix = name == "weight" and isinstance(module, CONVERTIBLE)
            if not is_matrix and name not in stacks_of(module):
                continue
            own = getattr(module, "host_backend", backend)
            if weight.matrix.backend != own:
                install(module, renewed.setdefault(id(weight), weight.on_backend(own)), name)
            elif not isinstance(module, PackedModule):
                install(module, weight, name)  # type: ignore[arg-type]


def _ready_host_experts(model: nn.Module, backend: str) -> list[str]:
    experts = routed_experts(model).values()
    hosted = [each for each in experts if isinstance(each, HostExperts)]
    for module in hosted:
        # "sycl" names the GPU's kernels.
        module.host_backend = "auto" if backend == "sycl" else backend
    size = sum(each.nbytes for module in hosted for each in module.parameters()) / 1e6
    note = f"{len(hosted)} of {len(experts)} layers' experts run on the CPU ({size:,.1f} MB)"
    return [note] if hosted else []


def _keep_embeddings_on_host(model: nn.Module) -> list[str]:
    uses = [weight for _, weight in packed_weights(model)]
    notes = []
    for module in dict.fromkeys(vocabulary_modules(model, "get_input_embeddings")):
        if not isinstance(module, PackedEmbedding):
            notes.append("cpu_embedding has no effect: the embedding is not low-bit")
        elif sum(weight is module.weight for weight in uses) > 1:
            notes.append("cpu_embedding has no effect: the head needs the same table on the device")
        elif not module.stays_on_host:
            others = (each.device for each in model.parameters() if each is not module.weight)
            module.keep_on_host(next(others, module.weight.device))
    return notes


def optimize_in_place(
    model: nn.Module,
    settings: Settings,
    statistics: Statistics | None = None,
    is_restored: bool = False,
    is_share: bool = False,
    untrained: Collection[str] = (),
) -> None:
    """A restored model keeps the weights that it was saved with, whatever we would convert now.

    So does a rank's share, whose formats were chosen for the whole model. The `untrained` tensors
    of a new head stay floats, so that they can be trained.
    """
    settings = _check_against_earlier(model, settings)
    if settings.backend != "auto":
        for device in {parameter.device for parameter in device_parameters(model)}:
            if device.type != "meta" and not (device.type == "cpu" and settings.cpu_embedding):
                get_backend(settings.backend, device)
    with restoring(model):
        notes = untrained_note(untrained)
        if not is_share:
            notes += _quantize(model, settings, statistics or Statistics(), is_restored, untrained)
        notes += _ready_host_experts(model, settings.backend)
        _adopt_packed_weights(model, settings.backend)
        if settings.cpu_embedding:
            notes += _keep_embeddings_on_host(model)
        for inner in _transformers_models(model):
            give_own_config(inner)
            extend(inner, OptimizedModel)
            for part in inner.modules():
                if isinstance(part, PreTrainedModel):
                    extend(part, MeasuredModel)
            set_record(inner, Record(settings, notes))
            if settings.optimize_llm:
                notes += patch(inner, settings)
            if isinstance(inner, GenerationMixin):
                extend(inner, DraftingModel)
        # A class that pickles itself, as traced modules do, would not survive a subclass.
        if not hasattr(model, "save_low_bit") and type(model).__reduce__ is object.__reduce__:
            extend(model, OptimizedModule)
        set_record(model, Record(settings, notes))


@contextmanager
def optimized_meanwhile(model: nn.Module, settings: Settings) -> Iterator[nn.Module]:
    with restoring(model, always=True):
        optimize_in_place(model, settings)
        yield model
