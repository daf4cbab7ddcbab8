"""Builds a stack's runner, and holds each of its layers to the layer's own forward."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import internals
from ...backends import get_backend
from ...compiler import adapters
from ...compiler.program import device_of
from ...families.spec import NotFusable
from ...families.stacks import reader_of
from ...mixins import original_class
from ...quant.convert import packed_weights
from ...runtime.stack import StackRunner
from ..building import _building, is_trusted
from ..guards import has_own_forward
from ..self_check import _FLOAT_TOLERANCE, _INT8_TOLERANCE, _ROUNDINGS_IN_A_LAYER, TiersDisagree
from .arguments import Masks, attention_name, inputs_of

_TOKENS, _ENCODED_TOKENS = 4, 3


def build(layers: nn.ModuleList, name: str, backend: str) -> StackRunner:
    _check_modules(layers, name)
    if len({*map(original_class, layers)}) != 1 or (read := reader_of(layers[0])) is None:
        raise NotFusable(f"{name} does not hold layers of one known class")
    if device_of(layers).type == "meta":
        raise NotFusable("its weights are on meta")
    like = next(each for each in layers.parameters() if each.ndim == 2)
    with _building(like):
        runner = StackRunner(list(map(read, layers)), get_backend(backend, like.device), like.dtype)
        attention_name(runner)
        _self_check(runner, layers, name)
    return runner


def _check_modules(layers: nn.ModuleList, prefix: str) -> None:
    adapted = adapters.parts_of(layers, layers.modules())
    for name, module in layers.named_modules(prefix=prefix):
        if module not in adapted and not is_trusted(module):
            adapters.refuse(module)
            cls = original_class(module)
            raise NotFusable(f"{name} is a custom {cls.__module__}.{cls.__name__}")
        if internals.offload_hook_of(module) is not None:
            raise NotFusable(f"the weights of {name} are offloaded")
        if has_own_forward(module, hub_kernels=True):
            raise NotFusable(f"the forward of {name} has been replaced")
        if module.training and module not in adapted and module is not layers:
            raise NotFusable(f"{name} is in training mode")


def _sample_call(runner: StackRunner) -> dict[str, Any]:
    spec, generator = runner.layers[0], torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(runner.like)

    batch = () if spec.is_packed else (1,)
    call: dict[str, Any] = {"hidden_states": noise(*batch, _TOKENS, runner.hidden.width)}
    if spec.is_packed:
        call["cu_seqlens"] = runner.like.new_tensor([0, _TOKENS], dtype=torch.int32)
    else:
        call["attention_mask"] = None
    if spec.rotates:
        angles = noise(*batch, _TOKENS, runner.heads.dim // 2).tile(2)
        call["position_embeddings"] = angles.cos(), angles.sin()
    if spec.cross is not None:
        call["encoder_hidden_states"] = noise(1, _ENCODED_TOKENS, runner.hidden.width)
    return call


def _self_check(runner: StackRunner, layers: nn.ModuleList, name: str) -> None:
    """As for a decoder, a layer is judged by what it adds to its input."""
    call, like = _sample_call(runner), runner.like
    eps, before = torch.finfo(like.dtype).eps, call["hidden_states"].float()
    is_packed = any(packed_weights(layers))
    tolerance = _INT8_TOLERANCE[like.itemsize] if is_packed else _FLOAT_TOLERANCE
    errors = []
    for index, layer in enumerate(layers):
        stock = original_class(layer).forward(layer, **call).float()  # type: ignore[attr-defined]
        ours = torch.empty_like(stock)
        runner(inputs_of(runner, index, call, Masks()), index, [ours])
        allowed = (tolerance + _ROUNDINGS_IN_A_LAYER * eps) * (stock - before).norm(dim=-1)
        allowed += 2 * eps * stock.norm(dim=-1) + torch.finfo(torch.float32).tiny
        errors.append(((ours - stock).norm(dim=-1) / allowed).mean())
    for index, error in enumerate(torch.stack(errors).tolist()):
        if not error <= 1:
            raise TiersDisagree(
                "the self-check found that the fused tier and Transformers' own code differ in "
                f"{name}.{index}, by {error:.3g} times the tolerance"
            )
