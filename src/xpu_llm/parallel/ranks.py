"""One process's place among the others, and all that it says to them."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..compiler.exchanges import is_rehearsal
from .calls import facts_of
from .outline import Outline
from .sizes import Sizes


@cache
def _groups(sizes: Sizes, world: Any) -> tuple[Any, Any]:
    """This rank's stage, and all ranks on the host. Making a group takes sockets and threads."""
    return dist.new_subgroups(sizes.tensor)[0], dist.new_group(backend="gloo")


@cache
def _background_group(world: Any) -> Any:
    """For a scheduler's thread, whose messages must not meet those of another thread's calls."""
    return dist.new_group(backend="gloo")


def _leave() -> None:
    _background_group.cache_clear()
    _groups.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def start(device: torch.device, **options: Any) -> None:
    """Form the default process group, unless the script has. `options` replace torchrun's."""
    if not dist.is_initialized():
        has_xccl = device.type == "xpu" and dist.is_xccl_available()
        dist.init_process_group("cpu:gloo,xpu:xccl" if has_xccl else "gloo", **options)
        atexit.register(_leave)


def init_pipeline_parallel() -> None:
    """For ipex-llm's scripts, which ask for their rank before they load a model."""
    start(_own_device(None))


def _own_device(asked: Any) -> torch.device:
    if isinstance(asked, dict) and asked.keys() == {""}:
        asked = asked[""]
    if asked in (None, "auto"):
        asked = "xpu" if torch.xpu.is_available() else "cpu"
    try:
        device = torch.device("xpu", asked) if type(asked) is int else torch.device(asked)
    except (TypeError, RuntimeError):
        device = None
    if device is None or device.type not in ("cpu", "xpu"):
        raise ValueError(
            f'With a distributed_config, device_map is "cpu", "xpu" or this rank\'s own card, not '
            f"{asked!r}."
        )
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= (cards := torch.xpu.device_count()):
        raise ValueError(
            f"This rank needs xpu:{index}, and the machine has {cards} Intel GPUs. Start one "
            'process for each, or pass device_map="cpu".'
        )
    torch.xpu.set_device(index)
    return torch.device("xpu", index)


class Ranks:
    """Neighbouring ranks form a stage, so that its many sums stay within one machine."""

    def __init__(self, sizes: Sizes, device_map: Any = None) -> None:
        self.sizes, self.device = sizes, _own_device(device_map)
        start(self.device)
        self.rank = dist.get_rank()
        self.stage, self.part = divmod(self.rank, sizes.tensor)
        self._own_stage, self._hosts = _groups(sizes, dist.group.WORLD)
        self._has_xccl = self.device.type == "xpu" and "xpu:" in dist.get_backend_config()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    @property
    def on_this_machine(self) -> tuple[int, int]:
        """This rank's index among those that see the same files, and their number."""
        count = os.environ.get("LOCAL_WORLD_SIZE")
        return (0, 1) if count is None else (int(os.environ["LOCAL_RANK"]), int(count))

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise dist.DistNetworkError(
                f"Rank {self.rank} has lost touch with another rank, which has probably ended. "
                f"That rank's output has the cause. ({error})"
            ) from error

    def _exchange(self, collective: Callable[..., Any], tensor: Tensor, **options: Any) -> Tensor:
        """What the collective leaves in its tensor, which may be `tensor` itself."""
        if is_rehearsal():
            return tensor
        if tensor.requires_grad:
            raise RuntimeError(
                "A model that is split over processes is for inference. Use torch.no_grad(), or "
                "train on one process."
            )
        # Float32 on both paths, so that they round alike. Gloo reaches only host memory.
        sent = tensor.to(self.device if self._has_xccl else "cpu", torch.float32).contiguous()
        with self._communicating():
            collective(sent, **options)
        return sent

    def sum_in_stage(self, tensor: Tensor) -> Tensor:
        """This may overwrite `tensor`, as the methods below may."""
        if is_rehearsal():
            # As if all had the same term, so that the self-check sees where the tiers sum.
            return tensor * self.sizes.tensor
        return self._exchange(dist.all_reduce, tensor, group=self._own_stage).to(tensor)

    def sum_over_all(self, tensor: Tensor) -> Tensor:
        return self._exchange(dist.all_reduce, tensor).to(tensor)

    def gather_from_all(self, tensor: Tensor) -> Tensor:
        """All ranks' tensors side by side."""
        parts = [tensor] * self.sizes.world

        def all_gather(sent: Tensor) -> None:
            parts[:] = [torch.empty_like(sent) for _ in parts]
            dist.all_gather(parts, sent)

        self._exchange(all_gather, tensor)
        return torch.cat(parts, -1).to(tensor)

    def send_on(self, tensor: Tensor) -> Tensor:
        """To the next stage."""
        self._exchange(dist.send, tensor, dst=self.rank + self.sizes.tensor)
        return tensor

    def receive(self, like: Tensor) -> Tensor:
        """From the stage before."""
        empty = like if is_rehearsal() else torch.empty_like(like)
        return self._exchange(dist.recv, empty, src=self.rank - self.sizes.tensor).to(like)

    def take_last_stages(self, states: Tensor) -> Tensor:
        if self.sizes.pipeline > 1 and not is_rehearsal():
            states.copy_(self._exchange(dist.broadcast, states, src=self.sizes.world - 1))
        return states

    def agree(self, tokens: Tensor, cache: Any, mask: Any, positions: Any, path: int) -> None:
        """Ranks that made different calls would add up unrelated numbers, without any error."""
        if is_rehearsal():
            return
        facts = facts_of(tokens, cache, mask, positions, path)
        for fact, values in zip(facts, self.compare(list(facts.values())), strict=True):
            if len(set(values)) > 1:
                raise RuntimeError(
                    f"The ranks' calls differ in {fact}. Every rank must make the same calls, and "
                    "seed any sampling of its own alike."
                )

    def compare(self, facts: Sequence[int]) -> list[list[int]]:
        """For each fact, every rank's value."""
        table = torch.zeros(len(facts), self.sizes.world, dtype=torch.int64, device="cpu")
        table[:, self.rank] = torch.tensor(facts, device="cpu")
        with self._communicating():
            dist.all_reduce(table, group=self._hosts)
        return table.tolist()

    def everyones(self, value: Any, in_background: bool = False) -> list[Any]:
        group = _background_group(dist.group.WORLD) if in_background else self._hosts
        values = [None] * self.sizes.world
        with self._communicating():
            dist.all_gather_object(values, value, group)
        return values

    @contextmanager
    def failing_together(self, kind: type[Exception]) -> Iterator[None]:
        """If any rank raises in here, the others raise a `kind` with its message."""
        try:
            yield
        except Exception as error:
            self.everyones(str(error) or repr(error))
            raise
        if problem := next(filter(None, self.everyones(None)), None):
            raise kind(problem)


def join(arguments: dict[str, Any], empty_model: Callable[[], Any]) -> Ranks | None:
    """Join the other ranks, if these arguments of `from_pretrained` ask for any.

    Transformers must not see those, so they are removed. It then maps the weights on the host.
    """
    if (sizes := Sizes.taken_from(arguments)) is None:
        return None
    sizes.check(Outline.of(empty_model()))
    return Ranks(sizes, arguments.pop("device_map", None))
