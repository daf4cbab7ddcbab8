"""A model's multi-token prediction (MTP) head, and what `generate(use_mtp=True)` needs for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ...families.spec import NotFusable
from ...mixins import Mixin, extend, original_class
from ...runtime.mtp import HeadRunner
from ...runtime.runner import Runner
from ..decoder import stepped_decoder
from ..guards import Guards

_tapped: ContextVar[list[Tensor] | None] = ContextVar("tapped", default=None)


def _like_index(layers: Any, config: Any) -> int:
    """The last of the model's layers that is of the head's kind."""
    kind = (getattr(config, "mtp_layer_types", None) or ["full_attention"])[0]
    kinds = getattr(config, "layer_types", None) or [kind] * len(layers)
    if kind not in kinds[: len(layers)]:
        raise NotFusable(f"the model has no {kind} layer like it")
    return max(index for index in range(len(layers)) if kinds[index] == kind)


class MtpHead(nn.Module):
    """Only weights: `HeadRunner` computes with them, and with the embedding and the `lm_head`."""

    def __init__(self, layers: Any, norm: nn.Module, config: Any) -> None:
        """With the classes of the model's own `layers` and final `norm`."""
        super().__init__()
        width, self.like_index = config.hidden_size, _like_index(layers, config)
        self.layer = original_class(layers[self.like_index])(config, self.like_index)
        self.embedding_norm, self.hidden_norm, self.norm = (
            original_class(norm)(width, eps=config.rms_norm_eps) for _ in range(3)
        )
        # The halves of one matrix, so that their inputs need not be joined.
        self.embedding_proj, self.hidden_proj = (nn.Linear(width, width, False) for _ in range(2))
        self._built: tuple[Runner, Guards, HeadRunner] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy builds its own plan, over its own tensors.
        return super().__getstate__() | {"_built": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._built = None
        return super()._apply(fn, recurse)

    def runner(self, model: Any, main: Runner) -> HeadRunner:
        """It moves to the model's device only now, and takes no memory there until then."""
        built = self._built
        if built is None or built[0] is not main or not built[1].unchanged():
            self.to(main.like.device)
            runner = HeadRunner(self, main, stepped_decoder(model), model)
            guards = Guards(module for child in self.children() for module in child.modules())
            built = self._built = main, guards, runner
        return built[2]


class _TappedDecoder(Mixin, nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        if not torch.compiler.is_compiling() and (states := _tapped.get()) is not None:
            states.append(output[0][0])
        return output


@contextmanager
def tapping(states: list[Tensor] | None) -> Iterator[None]:
    """`states` gets the last hidden states of this thread's calls to a decoder with a head."""
    token = _tapped.set(states)
    try:
        yield
    finally:
        _tapped.reset(token)


def head_of(model: Any) -> MtpHead | None:
    return vars(model).get("mtp_head")


def has_static_step(model: Any) -> bool:
    """Without one, the model does not draft with its head."""
    decoder = stepped_decoder(model)
    whole = None if decoder is None else decoder.fusion.current(decoder, model).whole
    return whole is not None and whole.runner.has_static_step


def attach_head(model: nn.Module, head: MtpHead) -> None:
    """Not as a child, which would be trained and adapted with the model."""
    vars(model)["mtp_head"] = head.eval().requires_grad_(False)
    if (decoder := stepped_decoder(model)) is not None:
        extend(decoder, _TappedDecoder)
