"""Finds the reading of a module that computes what the module's own forward does."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import get_backend, ops
from ...backends.split import plan_of
from ...backends.step import Batch, Step
from ...backends.torch_backend import route
from ...backends.torch_norm import normalize
from ...compiler import rotary
from ...compiler.linears import Context
from ...compiler.lowering import lower_layer
from ...compiler.program import state_of
from ...families.spec import Block, BlockList, ExpertsSpec, NotFusable, rope_in
from ...kv import DynamicNormalCache
from ...kv.hybrid import parts_of
from ...kv.layer import NormalLayer
from ...quant.convert import packed_weights
from . import candidates
from .recipes import NormRecipe, Reader
from .trace import Call, Trace

# What reading a module in the wrong way raises.
MISREAD = NotFusable, AttributeError, LookupError, RuntimeError, TypeError, ValueError
_ROWS = 48
# Every sixth row is this much larger than a real input, which shows a clamp.
_HUGE = 64
# The tiers round slightly different activations to int8.
_ROUNDED, _EXACT, _ROUNDINGS = 0.03, 1e-3, 8


def _errors(ours: Tensor, stock: Tensor) -> Tensor:
    """Each row's, relative to it. Those that overflow in stock are left out."""
    stock = stock.float().flatten(0, -2)
    errors = (ours.float().view_as(stock) - stock).norm(dim=1) / (stock.norm(dim=1) + 1e-30)
    return errors.nan_to_num(math.inf)[stock.isfinite().all(1)]


def _noise(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from (*value.parameters(), *value.buffers())
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple) or is_dataclass(value):
        for each in value if isinstance(value, tuple) else vars(value).values():
            yield from _tensors_in(each)


def _reads_all_of(module: nn.Module, body: Any) -> bool:
    """A weight that has no part in a short text, such as a sparse indexer's, has in a long one."""

    def identity(tensor: Tensor) -> int:
        return tensor.data_ptr() if type(tensor) in (Tensor, nn.Parameter) else id(tensor)

    return set(map(identity, _tensors_in(module))) <= set(map(identity, _tensors_in(body)))


def norm_recipe(parent: nn.Module, call: Call) -> NormRecipe:
    # With a mean, which tells the two kinds apart.
    x = (_noise(*call.input.shape) + 1).to(call.input)
    stock = call.module(x)
    for kind, offset in product(("rms", "layer"), (0, 1)):
        recipe = NormRecipe(call.name, kind, offset)  # type: ignore[arg-type]
        error = _errors(normalize(recipe.read(parent), x.float()), stock).max()
        if error < 1e-5 + 2 * torch.finfo(stock.dtype).eps:
            return recipe
    raise NotFusable(f"the kernels have no {type(call.module).__name__}")


class BlockReader:
    """For one call that a layer made to a child."""

    def __init__(self, trace: Trace, index: int, call: Call, backend: str) -> None:
        self._trace, self._index, self._call = trace, index, call
        self._backend = get_backend(backend, call.input.device)
        self._hidden = ops.Buffer("hidden", call.input.shape[-1])
        self._eps = torch.finfo(call.input.dtype).eps
        is_packed = any(packed_weights(call.module))
        self._tolerance = (_ROUNDED if is_packed else _EXACT) + _ROUNDINGS * self._eps

    def reader(self) -> Reader:
        call, name = self._call, type(self._call.module).__name__
        if call.takes_more or call.gives_more:
            found = self._best(candidates.mixers(call.module), self._mixer_error)
        else:
            found = self._best(candidates.feed_forwards(call.module), self._feed_forward_error)
            found = found or (candidates.call if self._treats_tokens_apart() else None)
        if found is None:
            raise NotFusable(f"the kernels have nothing that computes what its {name} does")
        return found

    def _best(self, readers: Iterable[Reader], error_of: Callable[[Any], float]) -> Reader | None:
        best, least = None, self._tolerance
        for reader in readers:
            with suppress(*MISREAD):
                body = reader(self._call.module, self._trace.decoder, self._index)
                if _reads_all_of(self._call.module, body) and (error := error_of(body)) < least:
                    # A less likely one has to be clearly better.
                    best, least = reader, error / 2
        return best

    def _run(self, body: Any, x: Tensor, routes: Tensor | None = None) -> tuple[Tensor, list[Any]]:
        """The block's output, and the state that it leaves."""
        layer, device = BlockList((Block(body),)), x.device
        rows, given, angles = x.float().view(-1, self._hidden.width), {}, None
        if rope := rope_in(layer):
            angles, positions = ops.Buffer("angles", rotary.width_of(rope)), self._trace.positions
            positions = positions[..., None].expand(-1, -1, 3) if rope.multimodal else positions
            given[angles] = rotary.call(rope, positions, None)[0].to(device).contiguous()
        context = Context(self._hidden, device, angles, rounds_inputs=self._backend.name != "torch")
        op_list = lower_layer(layer, context)
        plan = plan_of(op_list, [self._backend] * len(op_list), ())
        cache, states = DynamicNormalCache(), state_of(layer)
        cache.fits([states])
        table = cache.reserve(states, 1, len(rows), [x.new_empty(0)] * len(states))
        buffers = plan.allocate(len(rows), given | {self._hidden: rows.clone()})
        step, start = Step(Batch.dense(1, len(rows), len(rows)), buffers, table, dtype=x.dtype), 0
        for index, op in enumerate(op_list, 1):
            if isinstance(op, ops.Route) and routes is not None:
                plan.run(step, 0, start := index)
                self._logits = buffers[op.logits].clone()
                buffers[op.output].copy_(routes)
        plan.run(step, start)
        cache.advance(len(states), len(rows))
        return buffers[self._hidden] - rows, cache.parts

    def _mixer_error(self, body: Any) -> float:
        output, (state,) = self._run(body, self._call.input)
        errors = [_errors(output, self._call.output).mean()]
        if isinstance(state, NormalLayer):
            stock = parts_of([self._trace.cache.layers[self._index]])[0]
            for name in ("keys", "values"):
                ours, own = getattr(state, name), getattr(stock, name)
                errors.append(_errors(ours[:, :, -own.shape[2] :].contiguous(), own).mean())
        return float(max(errors))

    def _rows(self) -> Tensor:
        real = self._call.input
        rows = _noise(_ROWS, real.shape[-1]).to(real.device) * real.float().square().mean().sqrt()
        rows[::6] *= _HUGE
        return rows.to(real.dtype).view(*[1] * (real.ndim - 2), *rows.shape)

    def _feed_forward_error(self, body: Any) -> float:
        x, module = self._rows(), self._call.module
        if not isinstance(body, ExpertsSpec):
            return float(_errors(self._run(body, x)[0], module(x)).max())
        given: list[Any] = []
        with body.experts.register_forward_pre_hook(lambda _, args: given.extend(args)):
            stock = module(x)
        _, chosen, weights = given
        # With stock's choice, since rounding can tip a close one.
        output, _ = self._run(body, x, torch.cat([weights.float(), chosen], 1))
        is_right = self._routes_alike(body.routing, chosen, weights)
        return float(_errors(output, stock).max()) if is_right else math.inf

    def _routes_alike(self, rule: ops.Routing, chosen: Tensor, weights: Tensor) -> bool:
        """On nearly all the tokens whose choice no rounding of the logits would tip."""
        logits = self._logits

        def by_expert(weights: Tensor, chosen: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter(1, chosen.long(), weights.float())

        ours = by_expert(*route(rule, logits).chunk(2, 1))
        size = (1e-5 + self._eps) * logits.abs().amax(1, keepdim=True).clamp_min(1)
        is_clear = torch.arange(len(logits), device=logits.device) % 6 > 0
        for noise in _noise(4, *logits.shape).to(logits):
            other = by_expert(*route(rule, logits + size * noise).chunk(2, 1))
            is_clear &= ((other != 0) == (ours != 0)).all(1)
        is_same = (
            _errors(ours, by_expert(weights, chosen))[is_clear] < _EXACT + _ROUNDINGS * self._eps
        )
        return len(is_same) >= 4 and bool(is_same.float().mean() >= 0.9)

    def _treats_tokens_apart(self) -> bool:
        """And has no state, so that Python can call it on any tokens."""
        call = self._call
        if call.input.ndim != 3:
            return False
        errors = _errors(call.module(call.input.flip(1)).flip(1), call.output)
        return bool(errors.max() < self._tolerance)
