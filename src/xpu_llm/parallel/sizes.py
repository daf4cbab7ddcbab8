"""Reads the sizes of a `DistributedConfig`, and finds those that a model can take."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from transformers.distributed import DistributedConfig

from ..families.spec import (
    AttentionSpec,
    BlockList,
    CallSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MlpSpec,
    Recurrent,
    bodies_of,
)
from .outline import Outline, width_of

# Arguments of `from_pretrained` that stand for fields of the config. The last is ipex-llm's.
_LOOSE = {"tp_size": "tp_size", "tp_plan": "tp_plan", "pipeline_parallel_stages": "pp_size"}
_OTHER_SIZES = ("fsdp_size", "dp_replicate_size", "ep_size")


@dataclass(frozen=True)
class Sizes:
    tensor: int
    pipeline: int

    @classmethod
    def taken_from(cls, arguments: dict[str, Any]) -> "Sizes | None":
        """Removes them from the arguments of `from_pretrained`. None stands for one process."""
        config = arguments.pop("distributed_config", None)
        loose = {field: arguments.pop(name, None) for name, field in _LOOSE.items()}
        loose = {field: value for field, value in loose.items() if value not in (None, 1)}
        if isinstance(config, DistributedConfig):
            config = config.to_dict()
        if loose and isinstance(config, dict | None):
            config = config or {}
            if clashes := [
                name for name in loose if config.get(name) not in (None, 1, loose[name])
            ]:
                raise ValueError(f"{clashes[0]} is given twice. Keep the distributed_config's.")
            config = config | loose
        return cls.of(config)

    @classmethod
    def of(cls, config: Any) -> "Sizes | None":
        if config is None:
            return None
        if isinstance(config, dict):
            config = DistributedConfig(**config)
        if not isinstance(config, DistributedConfig):
            raise TypeError(
                "distributed_config takes a transformers.distributed.DistributedConfig, not a "
                f"{type(config).__name__}."
            )
        others = [name for name in _OTHER_SIZES if (getattr(config, name, None) or 1) > 1]
        others += ["enable_expert_parallel"] * bool(config.enable_expert_parallel)
        others += ["a tp_plan of your own"] * isinstance(config.tp_plan, dict)
        if others:
            raise ValueError(f"xpu_llm does not support {others[0]}. Use tp_size and pp_size.")
        counts = [1 if size is None else size for size in (config.tp_size, config.pp_size)]
        if not all(type(size) is int and size > 0 for size in counts):
            raise ValueError(f"tp_size and pp_size are positive integers, not {counts}.")
        return cls(*counts) if max(counts) > 1 else None

    @property
    def world(self) -> int:
        return self.tensor * self.pipeline

    def __str__(self) -> str:
        return f"tp_size={self.tensor}, pp_size={self.pipeline}"

    def check(self, outline: Outline) -> None:
        """This needs no other process, so that a mistake cannot leave one waiting."""
        layers, name = outline.layers, outline.model_type
        obstacle = next(filter(None, map(_obstacle, layers)), None)
        attentions = [each for layer in layers for each in bodies_of(layer, AttentionSpec)]
        heads = attentions[0].heads.queries if attentions else 1
        widths = [n for n in range(1, 2 if obstacle else heads + 1) if _divides(n, layers)]
        if self.tensor > 1 and obstacle:
            raise ValueError(f"tp_size cannot split a {name}, because {obstacle}. Use pp_size.")
        if self.tensor not in widths:
            raise ValueError(
                f"tp_size={self.tensor} does not divide the {heads} attention heads of this "
                f"{name}. These sizes work: {_listed(widths)}."
            )
        if self.pipeline > len(layers):
            raise ValueError(
                f"pp_size={self.pipeline} is more than this {name} has layers. These sizes work: "
                f"1 to {len(layers)}."
            )
        if (world := _world_size()) != self.world:
            fitting = [
                f"({Sizes(n, world // n)})"
                for n in widths
                if world % n == 0 and world // n <= len(layers)
            ]
            raise ValueError(
                f"{self} needs {self.world} processes, and there "
                f"{'is 1' if world == 1 else f'are {world}'}. Start the script with `torchrun "
                f"--nproc-per-node {self.world}`. For {world}, these sizes work: "
                f"{_listed(fitting) or 'none'}."
            )


def _world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _divides(size: int, layers: list[BlockList]) -> bool:
    return all(
        all(each.heads.queries % size == 0 for each in bodies_of(layer, AttentionSpec))
        and all(width_of(mlp.output) >= size for mlp in bodies_of(layer, MlpSpec))
        for layer in layers
    )


def _obstacle(layer: BlockList) -> str | None:
    """Why the layer cannot be split by heads and columns."""
    if bodies_of(layer, Recurrent):
        return "it has recurrent layers"
    if bodies_of(layer, LatentAttentionSpec):
        return "its heads share a latent (MLA)"
    if bodies_of(layer, ExpertsSpec):
        return "it has experts"
    if calls := bodies_of(layer, CallSpec):
        return f"its {type(calls[0].module).__name__} runs outside the kernels"
    attentions = bodies_of(layer, AttentionSpec)
    if not attentions:
        return "some of its layers have no attention"
    attention = attentions[0]
    if len(set(attention.qkv)) < len(attention.qkv):
        return "one linear gives both its keys and its values"
    if attention.gated or attention.gate is not None:
        return "its heads have output gates"
    if attention.slopes is not None or attention.sinks is not None:
        return "its heads have slopes or sinks"
    for norm in filter(None, (attention.query_norm, attention.key_norm)):
        weight = None if isinstance(norm, tuple) else norm.weight
        if isinstance(norm, tuple) or (weight is not None and weight.numel() > attention.heads.dim):
            return "its heads do not share one norm"
    return None
