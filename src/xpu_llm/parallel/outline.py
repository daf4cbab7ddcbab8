"""The parts of a model that parallelism divides, found through its family."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..families.reading import first_of
from ..families.registry import family_of
from ..families.spec import BlockList, Family, LayerSpec, NotFusable


@dataclass(frozen=True)
class Outline:
    decoder: Any
    family: Family
    layers: list[LayerSpec]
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
            modules = enumerate(getattr(decoder, family.layers))
            read = [family.read_layer(layer, decoder, index) for index, layer in modules]
            if any(isinstance(spec, BlockList) for spec in read):
                raise NotFusable("its layers have other blocks than attention and an MLP")
            layers = [
                spec for spec in read if isinstance(spec, LayerSpec) and spec.attention.causal
            ]
            if family.by_layer or len(layers) < len(read):
                raise NotFusable("it is only partly fused")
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


def width_of(linear: nn.Module) -> int:
    """Of its input."""
    return first_of(linear, "in_features", "nx")
