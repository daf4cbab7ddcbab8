"""How much the model's predictions suffer from rounding each weight.

To second order, KL divergence is half the square of the loss's change, where the labels are drawn
from the model itself. So one backward pass weighs the noise that rounding adds to every output.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import logging

from ...backends.ops import BLOCK
from ..convert import vocabulary_modules, weight_name
from ..inputs import Inputs
from ..matrix import PackedMatrix
from ..mixtures import first_projections, stacks_of
from ..modules import LowBitConv1D, LowBitLinear, own_packed_weights
from .text import run

_TOKENS = 1024
# A backward pass keeps every layer's activations for this many.
_WINDOW = 128
_PROBES = 32
_SLAB_ELEMENTS = 1 << 22
_PLAIN_FORWARDS = LowBitLinear.forward, LowBitConv1D.forward


class _Tap(torch.autograd.Function):
    """Passes `y` on. `on_gradient` gets its gradient, and returns that of `x`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor, y: Tensor, on_gradient: Any) -> Tensor:
        ctx.on_gradient = on_gradient
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.on_gradient(gradient), None, None


def _transposed_product(gradient: Tensor, matrix: PackedMatrix) -> Tensor:
    """In float32, which is the only fast dtype on many CPUs."""
    rows = gradient.reshape(-1, matrix.rows).float()
    total, step = rows.new_zeros(len(rows), matrix.columns), -(-_SLAB_ELEMENTS // matrix.columns)
    for ids in torch.arange(matrix.rows, device=rows.device).split(step):
        total.addmm_(rows[:, ids], matrix.lookup(ids))
    return total.view(*gradient.shape[:-1], -1).to(gradient.dtype)


def _remaining_variances(inputs: Inputs, device: torch.device) -> Tensor:
    """Of each input, the part that error feedback cannot cancel. Rotation evens out a block's."""
    pivots = torch.cat([span.own_pivots for span in inputs.spans(device)])
    evened = (2 * torch.linalg.cholesky(pivots).diagonal(dim1=1, dim2=2).log().mean(1)).exp()
    return evened.repeat_interleave(BLOCK)[: len(inputs.squares)]


@dataclass(frozen=True)
class _Noise:
    """What rounding adds to a linear's outputs, if its errors were as large as its weights."""

    of_rows: Tensor
    """Each output's variance, for a typical token."""
    of_columns: Tensor
    """Times a token's squares, how much more it gets. Error feedback spares the columns of large
    inputs, so an attention sink gets far less than its norm suggests."""

    @classmethod
    def of(cls, matrix: PackedMatrix, inputs: Inputs, device: torch.device) -> "_Noise":
        generator = torch.Generator().manual_seed(0)
        probes = torch.randn(_PROBES, matrix.columns, generator=generator, device="cpu")
        outputs = matrix.multiply(probes.to(device) * _remaining_variances(inputs, device).sqrt())
        squares = inputs.deviations.square().flatten()[: matrix.columns].to(device)
        damped = squares + inputs.damping
        return cls(outputs.square().mean(0), 1 / damped / (squares / damped).sum().clamp_min(1))


class _Taps:
    def __init__(self, inputs_of: Callable[[str], Inputs | None]) -> None:
        self.costs: dict[str, float] = defaultdict(float)
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._inputs_of, self._noise = inputs_of, dict[str, _Noise]()
        self._given: Tensor | None = None

    def _detach_input(self, module: nn.Module, args: Any) -> Any:
        self._given = args[0] if args else None
        return (args[0].detach(), *args[1:]) if args else None

    def _tap_linear(self, name: str, module: Any, args: Any, y: Any) -> Any:
        x, matrix = self._given, module.weight.matrix
        if x is None:
            return None
        if name not in self._noise and (inputs := self._inputs_of(name)) is not None:
            self._noise[name] = _Noise.of(matrix, inputs, x.device)
        noise = self._noise.get(name)
        if noise is not None:
            energy = x.detach().flatten(0, -2).float().square() @ noise.of_columns

        def on_gradient(gradient: Tensor) -> Tensor:
            if noise is not None:
                squares = gradient.flatten(0, -2).float().square()
                self.costs[name] += float(energy @ squares @ noise.of_rows)
            return _transposed_product(gradient, matrix.with_data(matrix.data.to(gradient.device)))

        return _Tap.apply(self.anchor, x, y, on_gradient)

    def _tap_output(self, shares: dict[str, float], module: Any, args: Any, y: Any) -> Any:
        """For weights whose relative error becomes that of the module's output, times a share."""
        if not isinstance(y, Tensor):
            return None
        power = y.detach().float().square().mean(-1)

        def on_gradient(gradient: Tensor) -> Tensor:
            cost = float((power * gradient.float().square().sum(-1)).sum())
            for name, share in shares.items():
                self.costs[name] += share * cost
            return gradient

        return _Tap.apply(self.anchor, y, y.detach(), on_gradient)

    def _share(self, name: str, is_gated: bool) -> float:
        """What error feedback leaves. The errors of a gate and of what it multiplies add up."""
        if (inputs := self._inputs_of(name)) is None:
            return 1 + is_gated
        some = inputs.of_expert(int(inputs.tokens.argmax()))
        left = _remaining_variances(some, some.squares.device).sum()
        return (1 + is_gated) * float(left / some.deviations.square().sum().clamp_min(1e-30))

    def attach(self, path: str, module: nn.Module, undo: ExitStack) -> None:
        names = {each: weight_name(path, each) for each in own_packed_weights(module)}
        if not names:
            return
        if stacks_of(module) or isinstance(module, nn.Embedding):
            is_alone = len(first_projections(module)) == 1 < len(names)
            gated = first_projections(module) if is_alone else ()
            shares = {name: self._share(name, each in gated) for each, name in names.items()}
            hook = partial(self._tap_output, shares)
        elif type(module).forward in _PLAIN_FORWARDS:
            undo.enter_context(module.register_forward_pre_hook(self._detach_input))
            hook = partial(self._tap_linear, names["weight"])
        else:
            hook = partial(self._tap_output, {names["weight"]: self._share(names["weight"], False)})
        undo.enter_context(module.register_forward_hook(hook))


def _loss(output: Any, predicts_tokens: bool, generator: torch.Generator) -> Tensor:
    values = (output if isinstance(output, Tensor) else output[0]).flatten(0, -2).float()
    if predicts_tokens:
        labels = values.detach().softmax(-1).cpu().multinomial(1, generator=generator)
        return F.cross_entropy(values, labels[:, 0].to(values.device), reduction="sum")
    # The same for the squared error of an embedder's or a classifier's outputs.
    directions = torch.randn(values.shape, generator=generator, device="cpu").to(values.device)
    return (values * directions).sum() / values.detach().square().mean().sqrt()


def measure_sensitivities(
    model: nn.Module, batches: Sequence[Tensor], inputs_of: Callable[[str], Inputs | None]
) -> dict[str, float]:
    """For each weight, the KL divergence for each unit of relative squared error."""
    every = [row[None, :_WINDOW] for ids in batches for row in ids]
    windows = every[:: max(1, sum(each.numel() for each in every) // _TOKENS)]
    predicts_tokens = bool(vocabulary_modules(model, "get_output_embeddings"))
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
        taps = _Taps(inputs_of)
        for path, module in model.named_modules():
            taps.attach(path, module, undo)
        for ids in logging.tqdm(windows, desc="Measuring sensitivity", delay=1):
            loss = _loss(run(model, ids.clone()), predicts_tokens, generator)
            torch.autograd.grad(loss, taps.anchor, allow_unused=True)
    tokens = sum(each.numel() for each in windows)
    return {name: cost / (2 * tokens) for name, cost in taps.costs.items()}
