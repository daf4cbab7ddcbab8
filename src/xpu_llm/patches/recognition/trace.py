"""Runs a few tokens through a decoder, and notes what each module in its layers got and gave."""

import threading
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...kv import DynamicNormalCache
from ..arguments import cache_argument
from ..self_check import evaluating

# Uneven, so that the kind of rope shows in the keys.
_POSITIONS = [0, 5, 11, 23]


@dataclass
class Call:
    name: str
    module: Any
    input: Tensor
    takes_more: bool
    """Whether it got anything beside `input`."""
    output: Any = None
    gives_more: bool = False


class Trace:
    def __init__(self, decoder: Any, layers: nn.ModuleList) -> None:
        self.calls: dict[nn.Module, list[Call]] = defaultdict(list)
        """Those of each layer's children, and of the decoder's own, in order."""
        self.decoder, self.cache = decoder, DynamicNormalCache(config=decoder.config)
        self._thread, self._open = threading.get_ident(), list[Call | None]()
        count, device = len(_POSITIONS), decoder.device
        rows = len(decoder.get_input_embeddings().weight)
        ids = torch.tensor([[rows * (i + 1) // (count + 1) for i in range(count)]], device=device)
        self.positions = torch.tensor([_POSITIONS], device=device)
        with evaluating(decoder), ExitStack() as stack:
            for parent in (decoder, *layers):
                for name, child in parent.named_children():
                    self._watch(stack, parent, name, child)
            cache = {cache_argument(type(decoder)): self.cache}
            decoder.forward(ids, position_ids=self.positions, use_cache=True, **cache)

    def _watch(self, stack: ExitStack, parent: nn.Module, name: str, child: nn.Module) -> None:
        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            if threading.get_ident() == self._thread:
                first, call = args[0] if args else kwargs.get("hidden_states"), None
                if isinstance(first, Tensor):
                    call = Call(name, module, first.clone(), len(args) + len(kwargs) > 1)
                    self.calls[parent].append(call)
                self._open.append(call)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if threading.get_ident() == self._thread and (call := self._open.pop()):
                call.gives_more = isinstance(output, tuple)
                first = output[0] if call.gives_more else output
                call.output = first.clone() if isinstance(first, Tensor) else None

        stack.enter_context(child.register_forward_pre_hook(enter, with_kwargs=True))
        stack.enter_context(child.register_forward_hook(leave))
