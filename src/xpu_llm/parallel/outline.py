"""The parts of a model that parallelism divides, found through its family."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..families.reading import first_of
from ..families.registry import family_of
from ..families.spec import (
    AttentionSpec,
    BlockList,
    CallSpec,
    Family,
    LayerInputSpec,
    NotFusable,
    as_blocks,
    attention_in,
    bodies_of,
)
from ..quant.mixtures import stacks_of

_LAYER_INPUTS = "embed_tokens_per_layer", "per_layer_model_projection"


@dataclass(frozen=True)
class Outline:
    decoder: Any
    family: Family
    layers: list[BlockList]
    embedding: Any
    head: Any

    @classmethod
    def of(cls, model: Any) -> "Outline":
        """The model needs no weights."""
        found = [(each, family) for each in model.modules() if (family := family_of(each))]
        try:
            if len(found) != 1 or model.config.is_encoder_decoder:
                raise NotFusable("it is not among the fused families")
            decoder, family = found[0]
            if family.streams is not None:
                raise NotFusable("its residual has several streams")
            modules = enumerate(getattr(decoder, family.layers))
            read = [family.read_layer(layer, decoder, index) for index, layer in modules]
            layers = [as_blocks(spec) for spec in read if spec is not None]
            if family.by_layer or len(layers) < len(read):
                raise NotFusable("it is only partly fused")
            for layer in layers:
                _check_blocks(layer, decoder)
        except NotFusable as error:
            raise ValueError(
                f"A {model.config.model_type} cannot be split over processes, because {error}. "
                "Pass a device_map that names several devices instead."
            ) from error
        return cls(
            decoder, family, layers, decoder.get_input_embeddings(), model.get_output_embeddings()
        )

    @property
    def model_type(self) -> str:
        return self.decoder.config.model_type

    @property
    def stack(self) -> Any:
        return getattr(self.decoder, self.family.layers)

    @property
    def layer_inputs(self) -> tuple[Any, Any] | None:
        """The table and the linear whose outputs have a run for each layer."""
        table, linear = (getattr(self.decoder, name, None) for name in _LAYER_INPUTS)
        return None if table is None or linear is None else (table, linear)

    @property
    def borders(self) -> list[int]:
        """The layers that can start a stage. Those that share keys and values stay together."""
        sources = [getattr(attention_in(layer), "shared_from", None) for layer in self.layers]
        return [
            index
            for index in range(len(sources))
            if all(source is None or source >= index for source in sources[index:])
        ]

    def stage(self, number: int, stages: int) -> range:
        """As even as the borders allow. They are drawn from the end, where shared layers are."""
        borders, start = self.borders, len(self.layers)
        for later in range(stages - 1, number - 1, -1):
            stop, even = start, -(-start * later // (later + 1))
            free = (each for each in borders[later:] if each < stop)
            start = min((abs(each - even), each) for each in free)[1]
        return range(start, stop)

    def holder_of(self, view: Tensor) -> tuple[nn.Module, str] | None:
        """The module and the attribute that a spec's tensor shows."""
        return self._holders.get(view.untyped_storage())

    @cached_property
    def _holders(self) -> dict[Any, tuple[nn.Module, str]]:
        return {
            tensor.untyped_storage(): (module, name)
            for module in self.stack.modules()
            for named in (module.named_parameters, module.named_buffers)
            for name, tensor in named(recurse=False)
            if type(tensor) in (Tensor, nn.Parameter)
        }


def _check_blocks(layer: BlockList, decoder: Any) -> None:
    if not all(each.causal for each in bodies_of(layer, AttentionSpec)):
        raise NotFusable("it is only partly fused")
    if bodies_of(layer, LayerInputSpec) and not all(hasattr(decoder, n) for n in _LAYER_INPUTS):
        raise NotFusable("its layers have inputs of their own, from other modules than Gemma's")
    called = (each for spec in bodies_of(layer, CallSpec) for each in spec.module.modules())
    if any(hasattr(each, "layer_idx") for each in called):
        # A stage numbers its layers from 0, and the self-check would see the same wrong index.
        raise NotFusable("the module of a CallSpec may depend on its layer_idx")


def width_of(linear: nn.Module) -> int:
    """Of its input."""
    return first_of(linear, "in_features", "nx")


def height_of(linear: nn.Module) -> int:
    """The width of its output."""
    return first_of(linear, "out_features", "nf")


def is_turned(module: nn.Module, attribute: str) -> bool:
    """Whether this weight has its inputs before its outputs."""
    if (stacking := stacks_of(module).get(attribute)) is not None:
        return stacking.transposed
    return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
