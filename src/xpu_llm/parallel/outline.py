"""The parts of a model that parallelism divides, found through its family."""

from dataclasses import dataclass
from typing import Any

from torch import nn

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
    bodies_of,
)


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
                _check_blocks(layer)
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


def _check_blocks(layer: BlockList) -> None:
    attentions = bodies_of(layer, AttentionSpec)
    if not all(each.causal for each in attentions):
        raise NotFusable("it is only partly fused")
    if any(each.shared_from is not None for each in attentions):
        raise NotFusable("its layers share keys and values")
    if bodies_of(layer, LayerInputSpec):
        raise NotFusable("each of its layers has an input of its own")
    called = (each for spec in bodies_of(layer, CallSpec) for each in spec.module.modules())
    if any(hasattr(each, "layer_idx") for each in called):
        # A stage numbers its layers from 0, and the self-check would see the same wrong index.
        raise NotFusable("the module of a CallSpec may depend on its layer_idx")


def width_of(linear: nn.Module) -> int:
    """Of its input."""
    return first_of(linear, "in_features", "nx")
