"""Linear, embedding and expert modules whose weights are packed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .. import internals
from ..mixins import Mixin, extend, original_class, retract, set_class
from .experts import PackedExperts
from .offloaded import PackedWeightsMap
from .state_dicts import label_for, make_loadable
from .weight import PackedWeight

CONVERTIBLE = (nn.Linear, nn.Embedding, Conv1D)


def own_packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    parameters = internals.parameters_of(module).items()
    return {name: each for name, each in parameters if isinstance(each, PackedWeight)}


class PackedModule(Mixin, nn.Module):
    """Keeps weights packed through casts, moves, assignment and state dicts."""

    weight: Any
    stays_on_host = False

    @property
    def packed_weight(self) -> PackedWeight | None:
        """None if the weight has been taken away, as parametrizations and offloading do."""
        weight = internals.parameters_of(self).get("weight")
        return weight if isinstance(weight, PackedWeight) else None

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assigned packed data gets its wrapper. A float parameter is kept as it is."""
        old = internals.parameters_of(self).get(name)
        if isinstance(old, PackedWeight) and param is not None:
            stored = old.packed
            is_data = param.dtype == stored.dtype and (
                stored.is_meta or stored.dtype == torch.uint8
            )
            if is_data and not isinstance(param, PackedWeight):
                param = old.with_data(param.detach()).as_parameter()
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        hook = internals.offload_hook_of(self)
        if hook is not None and not isinstance(hook.weights_map, PackedWeightsMap):
            # Views, which stay without data while the hook swaps the parameters.
            outlines = {key: each.detach() for key, each in own_packed_weights(self).items()}
            hook.weights_map = PackedWeightsMap(hook.weights_map, outlines)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, PackedWeight):
                return fn(tensor)
            # An empty tensor shows what `fn` would do, without it touching codes or scales.
            like = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            device = tensor.device if self.stays_on_host else like.device
            with torch.inference_mode(False):
                data = tensor.packed
                data = torch.empty_like(data, device=device) if data.is_meta else data.to(device)
            return tensor.with_data(data, like.dtype)

        return super()._apply(convert, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in own_packed_weights(self).items():
            destination[prefix + name] = weight.packed
            # With `keep_vars`, savers and tracers ask for the model's own tensors.
            if not keep_vars:
                destination.update(label_for(prefix + name, weight))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        assigns = local_metadata.get("assign_to_params_buffers", False)
        for name, weight in own_packed_weights(self).items():
            make_loadable(prefix + name, weight, state_dict, assigns)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def extra_repr(self) -> str:
        parts = [super().extra_repr()]
        if formats := [each.matrix.format.name for each in own_packed_weights(self).values()]:
            parts.append(f"low_bit={'/'.join(dict.fromkeys(formats))}")
        return ", ".join(filter(None, parts))


def _in_autocast_dtype(weight: Tensor) -> Tensor:
    """Autocast's own cast would give floats, which autograd then keeps for the backward pass."""
    kind = weight.device.type
    if isinstance(weight, PackedWeight) and kind != "meta" and torch.is_autocast_enabled(kind):
        return weight.over(weight.matrix, torch.get_autocast_dtype(kind))
    return weight


class LowBitLinear(PackedModule, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = None if internals.is_watched() else self.packed_weight, self.bias
        needs_grad = torch.is_grad_enabled() and (input.requires_grad or self.weight.requires_grad)
        if weight is None or weight.transposed or needs_grad or type(input) is not Tensor:
            # The same kernel, reached through the dispatcher so that autograd or a tracer sees it.
            return F.linear(input, _in_autocast_dtype(self.weight), bias)
        y = weight.matrix.multiply(input)
        dtype = input.dtype
        if torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
        return (y if bias is None else y + bias).to(dtype)


class LowBitConv1D(PackedModule):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, _in_autocast_dtype(self.weight).T, self.bias)  # type: ignore[arg-type]


class PackedEmbedding(PackedModule):
    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.stays_on_host:
            return super().forward(input, *args, **kwargs)
        return super().forward(input.cpu(), *args, **kwargs).to(self.output_anchor.device)

    def keep_on_host(self, output_device: torch.device) -> None:
        """Keep the table in host memory. Its rows go to wherever the rest of the model is."""
        self.stays_on_host = True
        anchor = torch.empty(0, dtype=torch.uint8, device=output_device)
        self.register_buffer("output_anchor", anchor, persistent=False)
        self.weight = self.weight.with_data(self.weight.packed.cpu()).as_parameter()


class LowBitEmbedding(PackedEmbedding, nn.Embedding):
    pass


class LowBitExperts(PackedModule):
    """Runs the model's own loop over the chosen experts.

    Transformers' grouped and batched implementations would dequantize all of them.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # A graph cannot hold a loop that depends on the data.
            return super().forward(*args, **kwargs)
        stock: Any = super().forward
        return internals.eager_experts_forward(stock.__func__)(self, *args, **kwargs)


def install(module: nn.Module, weight: nn.Parameter, attribute: str = "weight") -> None:
    """Give a convertible module a packed weight. It keeps its identity, hooks and own forward."""
    if isinstance(weight, PackedExperts):
        extend(module, LowBitExperts)
        # The module stays unmarked, since its other parameters may still need the initializer.
        setattr(module, attribute, weight)
        return
    if type(module) is nn.Linear:
        set_class(module, LowBitLinear)
    elif type(module) is nn.Embedding:
        set_class(module, LowBitEmbedding)
    elif type(module) is Conv1D:
        extend(module, LowBitConv1D)
    else:
        extend(module, PackedEmbedding if isinstance(module, nn.Embedding) else PackedModule)
    module.weight = weight
    internals.mark_initialized(module)


def uninstall(module: nn.Module) -> None:
    """Give a module whose weights are floats again the class that it had before `install`."""
    if not isinstance(module, PackedModule):
        return
    if vars(module).pop("stays_on_host", False):
        module.weight.data = module.weight.data.to(module.output_anchor.device)
        del module.output_anchor
    stock = {LowBitLinear: nn.Linear, LowBitEmbedding: nn.Embedding}
    retract(module, PackedModule, stock.get(original_class(module)))
