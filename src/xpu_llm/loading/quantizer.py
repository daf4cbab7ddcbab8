"""Plugs into `from_pretrained`: quantizes float tensors as they arrive, or restores packed ones."""

import copy
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, MergeModulelist, WeightConverter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantizer

from .. import internals
from ..checkpoints.contradictions import Expectations, shapes_of
from ..checkpoints.heads import is_in_head
from ..checkpoints.mapped import MappedFiles
from ..errors import CheckpointError
from ..importers.undescribed import check_holds_floats
from ..parallel import Ranks, Share, Sizes
from ..quant import huge_pages
from ..quant.convert import Target, check_names, pack, select
from ..quant.experts import PackedExperts
from ..quant.formats import Format
from ..quant.mixtures import stacks_of
from ..quant.modules import install
from ..quant.recipe import AUTO, Recipe
from ..quant.weight import PackedWeight
from ..settings import Record, add_notes, set_record
from .config import METHOD
from .expert_split import AutoSplit, Weights, packed_sizes
from .expert_streams import StreamingConverter, pack_experts
from .in_place import optimize_in_place
from .mtp import load_head
from .offloading import Placement
from .request import Request, current_request
from .restoring import SavedCheckpoint


@register_quantizer(METHOD)
class LowBitQuantizer(HfQuantizer):
    is_trainable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._formats: dict[str, Format] = {}
        self._handled: set[str] = set()
        """The tensors that go through `quantize`."""
        self._targets: dict[str, Target] = {}
        self._shapes: dict[str, Sequence[int]] = {}
        self._saved: SavedCheckpoint | None = None
        self._error: Exception | None = None
        self.streamed: set[str] = set()
        """The stacks of experts among them that are packed one expert at a time."""
        self._model: Any = None
        self._split: AutoSplit | None = None
        self._placement: Placement | None = None
        self._share: Share | None = None
        self._notes: list[str] = []
        self._untrained: Collection[str] = ()
        self._request = current_request() or Request()

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        # We change the one that Transformers follows.
        return dict(device_map) if isinstance(device_map, dict) else device_map

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        packed = packed_sizes(self._targets.values())
        packed |= {name: each.data.nbytes for name, each in self._request.imported.items()}
        split = AutoSplit(self._model, Weights.of(self._model, packed), max_memory)
        self._split = split if split.is_needed else None
        return max_memory if self._split is None else split.max_memory()

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        """Transformers calls this again with a map that it has inferred."""
        if self._split is not None:
            device_map |= self._split.places(device_map)
        if self._model is not None:
            self._place(device_map)

    def _place(self, device_map: Any) -> None:
        if isinstance(device_map, dict):
            folder = self._request.offload_folder
            self._placement = Placement(self._model, device_map, self.streamed, folder)

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        files = [Path(file) for file in checkpoint_files or ()]
        self._files = [*files, *self._request.files]
        self._mapped = MappedFiles(self._files)
        self._model = model
        if Sizes.of(getattr(model.config, "distributed_config", None)) is not None:
            raise ValueError(
                "Transformers' own parallel plans cannot divide low-bit weights. Give the "
                "distributed_config to xpu_llm.AutoModelForCausalLM.from_pretrained."
            )
        self._expectations = Expectations(model, files)
        internals.on_loading_report(model, self._check_report)
        if self.pre_quantized:
            self._prepare_for_saved(model, files)
        else:
            self._prepare_for_floats(model, files)
        self._handled = {*self._formats, *self._request.unstacked}
        if self._request.ranks is not None:
            self._prepare_share(model, self._request.ranks)
        # Casting on the way in would make a float copy, or spoil packed 16-bit weights.
        internals.load_without_cast(model, self._handled)
        self._place(kwargs.get("device_map"))

    def _prepare_share(self, model: Any, ranks: Ranks) -> None:
        if not self._settings.optimize_llm:
            raise ValueError("A distributed_config needs optimize_llm=True.")
        self._share = share = Share(model, ranks, self._formats)
        if not self.pre_quantized:
            self._handled |= share.names.keys()
        for name in share.names:
            self._shapes.pop(name, None)

    def _check_report(self, report: Any) -> None:
        ranks, share = self._request.ranks, self._share
        if self._saved is not None:
            report.unexpected_keys = set(report.unexpected_keys) - self._saved.of_head
        if self._placement is not None:
            self._placement.end_loading()
        if share is not None:
            report.unexpected_keys = set(filterfalse(share.is_elsewhere, report.unexpected_keys))
        # A stage sees only its own layers.
        with nullcontext() if ranks is None else ranks.failing_together(CheckpointError):
            if self._error is not None:
                # Transformers would raise its own error for these, over ours.
                report.mismatched_keys.clear()
                raise self._error
            self._untrained = self._expectations.check_report(report)

    def _prepare_for_saved(self, model: Any, files: list[Path]) -> None:
        if not files:
            raise ValueError("A low-bit checkpoint is loaded from its folder, not a state_dict.")
        self._saved = saved = SavedCheckpoint(self.quantization_config, files)
        self._settings = replace(saved.settings, **self._request.overrides)
        if saved.is_packed and self._settings.low_bit == AUTO:
            self._settings.low_bit = saved.settings.low_bit
        if saved.is_packed and self._settings.recipe != saved.settings.recipe:
            raise ValueError(
                f"{files[0].parent} holds {saved.settings.recipe} weights. Start from the float "
                f"model to get {self._settings.recipe}."
            )
        # The saved patterns were checked on the class that saved them, and this may be another.
        recipe = Recipe(None) if saved.is_packed else self._settings.recipe
        is_given = "modules_to_not_convert" in self._request.overrides
        check_names(model, recipe, self._settings.modules_to_not_convert if is_given else ())
        saved.verify(self._request.ranks)
        saved.match(model, self._expectations)
        self._formats = saved.prepare(model, self._settings.backend)

    def _prepare_for_floats(self, model: Any, files: list[Path]) -> None:
        self.quantization_config.check()
        self._settings = settings = self.quantization_config.settings()
        if isinstance(settings.low_bit, float) and current_request() is None:
            raise ValueError(
                "A budget of bits needs a calibration, which Transformers' own from_pretrained "
                "cannot run. Use xpu_llm.AutoModelForCausalLM.from_pretrained(load_in_low_bit=...)."
            )
        check_names(model, settings.recipe, settings.modules_to_not_convert)
        check_holds_floats(model, files)
        self._shapes = shapes_of(model)
        if settings.low_bit is not None:
            keep, spent = settings.modules_to_not_convert, self._request.statistics.formats
            targets, self._notes = select(model, settings.recipe, keep, spent)
            self._targets = {name: each for each in targets for name in each.names}
        if self._request.ranks is None:
            self.streamed = {
                name
                for name, each in self._targets.items()
                if each.attribute in stacks_of(each.module) and name not in self._request.imported
            }
        self._formats = {name: target.format for name, target in self._targets.items()}
        self._formats |= {name: each.format for name, each in self._request.imported.items()}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._handled

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._placement is not None:
            # Sizes now serve only to warm the allocator with one block as large as the model,
            # and an Arc A770 allows 4 GB.
            return 0
        if param_name in self._formats and param.is_floating_point():
            return self._formats[param_name].bytes_per_weight
        return param.element_size()

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> list[Any]:
        conversions = super().update_weight_conversions(conversions, *args)
        if self._saved is not None:
            # Saved tensors have the model's own names and layouts, and packed ones can't be turned.
            renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
            return renamings if self._saved.renames else []
        if self._request.has_own_names:
            return []
        if self._targets:
            conversions = copy.deepcopy(conversions)
            for each in conversions:
                if type(each) is WeightConverter and self.streamed:
                    each.__class__ = StreamingConverter
                if (
                    isinstance(each, WeightConverter)
                    and type(each.operations[0]) is MergeModulelist
                ):
                    each.operations[0] = _MergeAndRelease(each.operations[0].dim, self._mapped)
        return conversions

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def quantize(self, model: Any, name: str, tensor: Any) -> Tensor:
        """For one of the `streamed`, the `tensor` may be `Unstacked`."""
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        expected = getattr(module, attribute)
        if name in self._request.imported:
            matrix = self._request.imported[name].with_data(tensor)
            if stacking := stacks_of(module).get(attribute):
                form = stacking.transposed, stacking.flat_count is not None
                weight: PackedWeight = PackedExperts(matrix, expected.dtype, *form)
            else:
                weight = PackedWeight(matrix, expected.dtype, isinstance(module, Conv1D))
            install(module, weight.as_parameter(), attribute)
            return getattr(module, attribute)
        if name in self._request.unstacked:
            device, tensor = tensor.device, self._request.unstacked[name]
            if name not in self.streamed:
                tensor = tensor.stacked(expected.dtype, device, self._mapped.release)
        share = self._share if self._share is not None and name in self._share.names else None
        if name not in self._targets and share is None:
            return tensor.to(expected.dtype)
        if tensor.shape != expected.shape and share is None and is_in_head(model, name):
            # Transformers then refuses it, or with ignore_mismatched_sizes makes a new one.
            self._handled.discard(name)
            return tensor
        # Transformers would bury an error in a report, so keep the first and raise it afterwards.
        try:
            if self._error is None:
                self._expectations.check_shape(name, tensor.shape, expected.shape)
                converted = self._converted(name, tensor, expected.dtype, share)
                self._mapped.release(tensor)
                if name not in self._targets:
                    return converted
                if self._placement is not None:
                    self._placement.spill(name, converted)
                install(module, converted, attribute)
        except Exception as error:
            self._error = error
        return getattr(module, attribute)

    def _converted(self, name: str, tensor: Tensor, dtype: Any, share: Share | None) -> Any:
        if share is not None and name not in self._targets:
            return share.take(name, tensor, dtype)
        target, backend = self._targets[name], self._settings.backend
        inputs = self._request.statistics.inputs(*target.names)
        if share is not None:
            return share.pack(target, tensor, dtype, backend, inputs)
        if self._share is not None:
            tensor = tensor.to(self._share.ranks.device)
        release = self._mapped.release
        if name not in self.streamed:
            return pack(target, tensor, backend, inputs, dtype, release)
        device = torch.device("cpu") if self._placement is None else self._placement.device_of(name)
        check = self._expectations.check_shape
        return pack_experts(target, tensor, backend, inputs, device, release, check)

    def _copy_out_of_files(self, model: Any) -> None:
        """Align the weights, and keep them from changing or vanishing with the file."""
        for name, parameter in model.named_parameters():
            packed = isinstance(parameter, PackedWeight)
            if self._placement is not None:
                self._placement.spill(name, parameter)
            data = parameter.packed if packed else parameter.detach()
            # On Windows, Transformers reads them into Python's memory, which is less aligned.
            if self._mapped.holds(data) or (data.is_cpu and data.data_ptr() % huge_pages.ALIGNMENT):
                own = huge_pages.empty(data.shape, data.dtype, data.device).copy_(data)
                parameter.data = parameter.with_data(own) if packed else own
                self._mapped.release(data)

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        # Transformers leaves the shapes of targets to us, and one that it splits off an unconverted
        # tensor does not pass through `quantize`.
        for name, shape in shapes_of(model).items():
            self._expectations.check_shape(name, shape, self._shapes.get(name, shape))
        # From here on it is the same as a model that `optimize_model` converted.
        internals.forget_quantizer(model)
        self._model = None
        if (share := self._share) is not None:
            share.take_the_rest(self._mapped.release)
        if self._saved is not None:
            self._saved.finish(model)
            self._copy_out_of_files(model)
            set_record(model, Record(self._saved.settings, []))
        if share is not None:
            share.connect(model)
            optimize_in_place(model, self._settings, is_share=True, untrained=self._untrained)
            add_notes(model, share.finish(model) + self._notes)
            return model
        is_restored = self._saved is not None and self._saved.is_packed
        notes = [] if self._placement is None else self._placement.dispatch(model)
        optimize_in_place(
            model, self._settings, self._request.statistics, is_restored, untrained=self._untrained
        )
        add_notes(model, notes)
        load_head(model, self._saved or self._files)
        return model


class _MergeAndRelease(MergeModulelist):
    """The quantizer sees only the stack, so the pages of each expert are given back here."""

    def __init__(self, dim: int, mapped: MappedFiles) -> None:
        super().__init__(dim)
        self.mapped = mapped

    def __deepcopy__(self, memo: dict[int, Any]) -> "_MergeAndRelease":
        return self

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        sources = [each for part in input_dict.values() if isinstance(part, list) for each in part]
        merged = super().convert(input_dict, *args, **kwargs)
        for source in sources:
            self.mapped.release(source)
        return merged


class _Quantize(ConversionOps):
    def __init__(self, quantizer: LowBitQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {
            name: self.quantizer.quantize(
                model, name, value[0] if isinstance(value, list) else value
            )
            for name, value in input_dict.items()
        }
