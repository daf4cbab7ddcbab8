"""Reads the sizes of a `DistributedConfig`, and finds those that a model can take."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from transformers.distributed import DistributedConfig

from ..families.spec import bodies_of
from .blocks import Indivisible, Place, Uneven, share_of
from .outline import Outline

# The largest tp_size that an error suggests.
_WIDEST = 64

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
        name, stages = outline.model_type, len(outline.borders)
        if self.tensor > 1 and isinstance(problem := _problem(outline, self.tensor), Indivisible):
            remedy = "Use pp_size" if stages > 1 else "Pass a device_map that names several devices"
            raise ValueError(f"tp_size cannot split a {name}, because {problem}. {remedy}.")
        if self.tensor > 1 and problem:
            raise ValueError(
                f"tp_size={self.tensor} does not divide the {problem} of this {name}. These sizes "
                f"work: {_listed(_widths(outline, range(1, _WIDEST + 1)))}."
            )
        if self.pipeline > stages:
            cause = f"is more than this {name} has layers"
            if stages < len(outline.layers):
                cause = f"would part layers of this {name} that share keys and values"
            working = f"1 to {stages}" if stages > 1 else "1"
            raise ValueError(
                f"pp_size={self.pipeline} {cause}. These sizes work: {working}. For more "
                "processes, use tp_size."
            )
        if (world := _world_size()) != self.world:
            fitting = (n for n in range(1, world + 1) if world % n == 0 and world // n <= stages)
            sizes = [f"({Sizes(n, world // n)})" for n in _widths(outline, fitting)]
            raise ValueError(
                f"{self} needs {self.world} processes, and there "
                f"{'is 1' if world == 1 else f'are {world}'}. Start the script with `torchrun "
                f"--nproc-per-node {self.world}`. For {world}, these sizes work: "
                f"{_listed(sizes) or 'none'}."
            )


def _world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _widths(outline: Outline, sizes: Iterable[int]) -> list[int]:
    return [size for size in sizes if size == 1 or _problem(outline, size) is None]


def _problem(outline: Outline, size: int) -> Indivisible | Uneven | None:
    """Why the layers cannot be split by heads and channels."""
    bodies = (body for layer in outline.layers for body in bodies_of(layer, object))
    try:
        for share in filter(None, (share_of(body, Place(0, size)) for body in bodies)):
            if not all(outline.holder_of(each.values) for each in share.vectors):
                raise Indivisible("its family computes values for its heads")
    except (Indivisible, Uneven) as problem:
        return problem
    return None
