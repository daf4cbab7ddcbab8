"""Builds checked plans for a decoder: one for all of it, or one for each layer that fits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import internals
from ..backends import get_backend
from ..compiler import adapters
from ..compiler.exchanges import rehearsal, with_counter
from ..compiler.program import device_of
from ..errors import BackendUnavailableError
from ..families.registry import family_of, is_recognized, is_users
from ..families.spec import AttentionSpec, BlockList, Family, NotFusable, as_blocks, bodies_of
from ..mixins import extend, original_class
from ..runtime.runner import Runner
from .guards import has_own_forward
from .layerwise import FusedLayer, LayerRunner
from .probes import Probe, probes_for
from .self_check import TiersDisagree, check_decoder, check_large_logits, check_layers

_TRUSTED_PACKAGES = ("transformers", "torch", "xpu_llm")


@dataclass(frozen=True)
class Whole:
    runner: Runner
    decoder_output: type
    owner_output: type


@dataclass(frozen=True)
class ByLayer:
    runners: dict[nn.Module, LayerRunner] = field(default_factory=dict)
    reason: str = ""
    """Why a layer of a kind that the family fuses is not among them."""
    widens: bool = False
    """Whether float32 can pass from the first layer of a float16 model through its last norm."""


class ByDesign(NotFusable):
    """The family leaves this to Transformers, so it is no cause for a warning."""


@contextmanager
def _building(root: Any) -> Iterator[None]:
    try:
        with torch.no_grad(), torch.autocast(root.device.type, enabled=False), rehearsal():
            yield
    except (NotFusable, BackendUnavailableError, MemoryError, torch.OutOfMemoryError):
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        # PyTorch has no class for this on a CPU, and the next call may well have the memory.
        if "allocate memory" in str(error) or "not enough memory" in str(error):
            raise
        raise NotFusable(f"building its plan raised {type(error).__name__}: {error}") from error


def _family(decoder: Any) -> Family:
    family = family_of(decoder)
    if family is None:
        raise NotFusable(f"its config has become that of a {decoder.config.model_type}")
    return family


def _read(family: Family, decoder: Any, layer: nn.Module, index: int) -> BlockList:
    spec = family.read_layer(layer, decoder, index)
    if spec is None:
        raise ByDesign
    return with_counter(layer, as_blocks(spec))


def whole(decoder: Any, owner: Any, backend: str) -> Whole:
    """With an `owner`, the plan includes its head."""
    root, family = decoder if owner is None else owner, _family(decoder)
    if family.by_layer:
        raise ByDesign
    _check_attention(decoder, "flash", "flex_attention")
    _check_modules(root.named_modules(), root, decoder)
    for layer in getattr(decoder, family.layers):
        device_of(layer)
    with _building(root):
        layers = enumerate(getattr(decoder, family.layers))
        specs = [_read(family, decoder, layer, index) for index, layer in layers]
        if not all(each.causal for spec in specs for each in bodies_of(spec, AttentionSpec)):
            # Only the decoder's forward knows which keys they see.
            raise ByDesign
        runner = Runner(decoder, owner, family, specs, backend)
        outputs = check_decoder(runner, root, decoder)
        for probe in _probes(decoder, dict(enumerate(specs))):
            check_decoder(runner, root, decoder, probe)
        if owner is not None and _is_untested(decoder):
            check_large_logits(runner, owner)
        return Whole(runner, *outputs)


def _is_untested(decoder: Any) -> bool:
    return is_users(decoder.config.model_type) or is_recognized(decoder)


def _probes(decoder: Any, specs: dict[int, BlockList]) -> Iterable[Probe]:
    """They take seconds on a large model, and the tests hold our own families to them."""
    return probes_for(specs, decoder.config) if _is_untested(decoder) else ()


def by_layer(decoder: Any, backend: str) -> ByLayer:
    try:
        family = _family(decoder)
    except NotFusable as error:
        return ByLayer(reason=str(error))
    runners, reasons = {}, []
    for index, layer in enumerate(getattr(decoder, family.layers)):
        try:
            _check_attention(decoder)
            _check_modules(layer.named_modules(prefix=f"{family.layers}.{index}"), decoder, decoder)
            with _building(decoder):
                spec = _read(family, decoder, layer, index)
                own = get_backend(backend, device_of(layer))
                runners[layer] = LayerRunner(decoder, family, spec, index, own)
        except ByDesign:
            continue
        except NotFusable as error:
            reasons.append(str(error))
    try:
        if runners:
            with _building(decoder):
                check_layers(runners, decoder)
                for probe in _probes(decoder, {each.index: each.spec for each in runners.values()}):
                    check_layers(runners, decoder, probe)
    except NotFusable as error:
        is_news = isinstance(error, TiersDisagree) or not reasons
        return ByLayer(reason=str(error) if is_news else reasons[0])
    for layer in runners:
        extend(layer, FusedLayer)
    widens = (
        len(runners) == len(getattr(decoder, family.layers))
        and all(runner.dtype == torch.float16 for runner in runners.values())
        and "RMS" in type(getattr(decoder, family.final_norm)).__name__
    )
    return ByLayer(runners, next(iter(reasons), ""), widens)


def _check_attention(decoder: Any, *others: str) -> None:
    """A function of the user's own may well agree with ours on the self-check's few tokens."""
    name = internals.attention_name(decoder.config) or "eager"
    is_usual = name in ("eager", "sdpa") or name.startswith("xpu_llm_")
    if not is_usual and not name.rpartition("/")[2].startswith(others):
        raise NotFusable(f"its attn_implementation is {name!r}")


def is_trusted(module: nn.Module) -> bool:
    return original_class(module).__module__.partition(".")[0] in _TRUSTED_PACKAGES


def _check_modules(modules: Iterable[tuple[str, nn.Module]], root: Any, decoder: Any) -> None:
    hub_kernels = getattr(root, "use_kernels", False)
    # Whoever registers a family vouches for its classes.
    trusts_all = is_users(decoder.config.model_type)
    modules = list(modules)
    # Python calls an embedding that is not plain, so PEFT may do anything to it.
    adapted = adapters.parts_of(decoder.get_input_embeddings(), (each for _, each in modules))
    for name, module in modules:
        if not trusts_all and module not in adapted and not is_trusted(module):
            adapters.refuse(module)
            cls = original_class(module)
            raise NotFusable(f"{name or 'the model'} is a custom {cls.__module__}.{cls.__name__}")
        is_inner = module not in (root, decoder)
        if internals.offload_hook_of(module) is not None:
            raise NotFusable(f"the weights of {name} are offloaded")
        if any(each.is_meta for each in module.parameters(recurse=False)):
            raise NotFusable("its weights are on meta")
        if is_inner and has_own_forward(module, hub_kernels):
            raise NotFusable(f"the forward of {name} has been replaced")
        if is_inner and module.training and not decoder.training and module not in adapted:
            raise NotFusable(f"{name} is in training mode")
