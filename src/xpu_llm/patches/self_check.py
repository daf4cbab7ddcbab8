"""Runs a few tokens through both tiers, and compares them stage by stage.

Each fused stage starts from the module tier's own input to it. Rounding then cannot add up over
the layers, so the tolerance can be tight enough to notice a small change in one.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..kv import DynamicNormalCache
from ..quant.convert import packed_weights
from .runner import Inputs, Runner
from .spec import NotFusable

# Uneven, so that a change to the rotation shows in the keys.
_POSITIONS = [0, 2, 7, 13]
_FLOAT_TOLERANCE = 1e-3
# The tiers round slightly different activations to int8, and so round some the other way: a few
# in a float32 model, and many in a 16-bit one.
_INT8_TOLERANCE = {4: 0.02, 2: 0.06}
_ROUNDINGS_IN_A_LAYER = 8


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _recording_inputs(modules: list[nn.Module]) -> Iterator[list[tuple[nn.Module, Tensor]]]:
    seen, thread = [], threading.get_ident()

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread:
            seen.append((module, (args[0] if args else kwargs["hidden_states"]).clone()))

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        yield seen


def _excess(ours: Tensor, stock: Tensor, before: Tensor | float, tolerance: float) -> Tensor:
    """The error as a share of what is allowed: over 1 fails.

    A layer is judged by what it adds to the residual stream, which can be far larger.
    """
    eps = torch.finfo(stock.dtype).eps
    stock, ours = stock.float(), ours.float().view(stock.shape)
    allowed = (tolerance + _ROUNDINGS_IN_A_LAYER * eps) * (stock - before).norm(dim=-1)
    allowed += 2 * eps * stock.norm(dim=-1) + torch.finfo(torch.float32).tiny
    return ((ours - stock).norm(dim=-1) / allowed).mean()


def measure(runner: Runner, root: nn.Module, module_tier: Callable[..., Any]) -> dict[str, float]:
    """Each stage's error as a share of its tolerance.

    `module_tier(ids, positions, cache)` gives the logits if the plan has a head, and otherwise the
    last hidden states.
    """
    spec, lowered, plan, device = runner.spec, runner.lowered, runner.plan, runner.like.device
    is_packed = any(packed_weights(root))
    tolerance = _INT8_TOLERANCE[runner.like.itemsize] if is_packed else _FLOAT_TOLERANCE
    stages = [*spec.layers, spec.final_norm[0]]
    vocabulary = spec.embedding.weight.shape[0]
    count = len(_POSITIONS)
    ids = torch.tensor([[vocabulary * (i + 1) // (count + 1) for i in range(count)]], device=device)
    positions = torch.tensor([_POSITIONS], device=device)

    stock_cache, cache = DynamicNormalCache(), DynamicNormalCache()
    with evaluating(root), _recording_inputs(stages) as seen:
        result = module_tier(ids, positions, stock_cache)
    if [module for module, _ in seen] != stages or len(stock_cache.layers) != len(spec.layers):
        raise NotFusable("its layers do not each run once, in order")
    states = [state for _, state in seen]

    cache.fits([None] * len(spec.layers))
    step = runner.step(ids, positions, runner.angles(Inputs(ids, cache, None, positions)), cache)
    hidden = step.buffers[lowered.hidden]
    plan.run(step, 0, lowered.layer_starts[0])
    embedded = hidden if lowered.embeds else spec.embedding(ids)
    errors = {"the embedding": _excess(embedded, states[0], 0, tolerance)}
    bounds = [*lowered.layer_starts, lowered.final_norm]
    for i, stock_layer in enumerate(stock_cache.layers):
        hidden.copy_(states[i][0])
        plan.run(step, bounds[i], bounds[i + 1])
        cache.layers[i].advance(count)
        errors[f"the keys of layer {i}"] = _excess(
            cache.layers[i].keys, stock_layer.keys, 0, tolerance
        )
        errors[f"layer {i}"] = _excess(hidden, states[i + 1], states[i].float(), tolerance)
    hidden.copy_(states[-1][0])
    plan.run(step, lowered.final_norm)
    errors["the output"] = _excess(
        step.buffers[lowered.logits or lowered.output], result, 0, tolerance
    )
    return dict(zip(errors, torch.stack(list(errors.values())).tolist(), strict=True))


def self_check(runner: Runner, root: nn.Module, module_tier: Callable[..., Any]) -> None:
    with torch.no_grad(), torch.autocast(runner.like.device.type, enabled=False):
        errors = measure(runner, root, module_tier)
    for stage, error in errors.items():
        if not error <= 1:
            raise NotFusable(
                f"the self-check found that {stage} differs between the fused tier and "
                f"Transformers' own code, by {error:.3g} times the tolerance"
            )
