"""Every private name of PyTorch and Transformers that the package reads or calls.

tests/test_internals.py fails when one moves, and also covers the private methods that we override.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils import _pytree
from transformers import GenerationMixin
from transformers.utils import output_capturing

T = TypeVar("T", bound=Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
TO_COPY = torch.ops.aten._to_copy.default
RESHAPE_ALIAS = torch.ops.aten._reshape_alias.default
map_only: Callable[..., Any] = _pytree.tree_map_only
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
STOCK_SAMPLE = GenerationMixin._sample
STOCK_ASSISTED_DECODING = GenerationMixin._assisted_decoding
CONFIG_FILE_ARGUMENT = "_configuration_file"
# Through these, a model decides what each step of generation is given.
STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def make_wrapper(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    """A tensor of class `cls` with no storage."""
    # An inference tensor could not be a view of an ordinary one, nor be used outside that mode.
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def written_tensors(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an ATen op changes."""
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [value]


def header_addresses(tensor: Tensor) -> list[int]:
    """The cache lines that asking a tensor for its address and size reads. Only to prefetch."""
    header = tensor._cdata
    return [id(tensor), header, header + 64, header + 128, tensor.untyped_storage()._cdata + 16]


def is_transforming() -> bool:
    """Whether something follows PyTorch's ops, and would miss what a native call does."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def is_in_autocast_block() -> bool:
    """Also within `__torch_dispatch__`, where autocast itself is off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def is_watched() -> bool:
    """Also under a dispatch mode, such as a FLOP counter."""
    return is_transforming() or torch._C._len_torch_dispatch_stack() > 0


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def global_forward_hooks() -> list[dict[int, Any]]:
    return [module_globals._global_forward_pre_hooks, module_globals._global_forward_hooks]


def is_capture_hook(hook: Any) -> bool:
    """Transformers leaves these installed after `output_hidden_states`; they are idle otherwise."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def recorded_outputs() -> set[str]:
    """What those hooks are collecting now, such as "attentions"."""
    return {name for name in output_capturing._active_collector.get() or () if name[0] != "_"}


def is_input_grad_hook(hook: Any) -> bool:
    """Gradient checkpointing leaves this on the embedding. It is idle without gradients."""
    name = getattr(hook, "__qualname__", "")
    return name.startswith("PreTrainedModel.enable_input_require_grads.")


def accelerate_hook_of(module: nn.Module) -> tuple[Any, Any]:
    """Accelerate's hook, and the forward that it wraps."""
    return vars(module).get("_hf_hook"), vars(module).get("_old_forward")


def offload_hook_of(module: nn.Module) -> Any:
    """The hook that brings in the module's weights, which may be one of a sequence."""
    hook, _ = accelerate_hook_of(module)
    hooks = getattr(hook, "hooks", [hook])
    return next((each for each in hooks if getattr(each, "offload", False)), None)


def mark_initialized(target: Any) -> None:
    """Keep Transformers' random initializer away from a module or tensor.

    It also fills the buffers that no checkpoint holds, such as the scale of Gemma's embedding. So a
    module with buffers stays unmarked, and relies on the marks of its parameters.
    """
    if not (isinstance(target, nn.Module) and buffers_of(target)):
        target._is_hf_initialized = True


def attention_name(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    """For this config alone: the public setter also changes its sub-configs."""
    config._attn_implementation_internal = name


def uses_attention_interface(model: nn.Module) -> bool:
    return getattr(model, "_supports_attention_backend", False)


def eager_experts_forward(forward: Any) -> Callable[..., Any]:
    """The forward that `use_experts_implementation` wrapped. Any other is returned as it is."""
    origin = getattr(forward, "__globals__", {}).get("__name__")
    return forward.__wrapped__ if origin == "transformers.integrations.moe" else forward


def gating_of(experts: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """From the gates and ups side by side, to the input of the down projection."""
    return getattr(experts, "_apply_gate", None)


def has_own_adapters(model: nn.Module) -> bool:
    """Whether `save_pretrained` would write a PEFT adapter instead of the model."""
    return getattr(model, "_hf_peft_config_loaded", False)


def fp32_modules(model: nn.Module) -> list[str]:
    """Modules that the model's authors keep in float32 whatever its dtype."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def unsaved_keys(model: nn.Module) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_save", None) or ())


def ignored_keys(model: nn.Module) -> list[str]:
    """Patterns of the tensors that the model's checkpoints may have, and that it does not load."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def unplaced_arguments(model: nn.Module) -> Any:
    """Those that accelerate's hooks must not move, such as the cache."""
    return getattr(model, "_skip_keys_device_placement", None)


def from_config(cls: Any, config: Any, **options: Any) -> Any:
    return cls._from_config(config, **options)


def initialize_module(model: Any, module: nn.Module) -> None:
    """Give one of the model's modules the random values that training starts from."""
    model._init_weights(module)


def apply_to_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module._apply(change)


def prefill(model: Any, ids: Tensor, config: Any, arguments: dict[str, Any]) -> Any:
    """The first forward of `generate`, over what the cache does not hold yet."""
    return model._prefill(ids, config, arguments, is_first_iteration=not config.is_assistant)


def candidate_generator(
    model: Any, config: Any, ids: Tensor, processors: Any, arguments: dict[str, Any], assistant: Any
) -> Any:
    """What drafts tokens for assisted decoding."""
    return model._get_candidate_generator(config, ids, ids, processors, arguments, assistant)


def pad_token_of(generation_config: Any) -> Tensor:
    return generation_config._pad_token_tensor


def _pattern_for(names: Iterable[str]) -> str:
    """Matches just these dotted names, up to the end. Parts that go on alike share a branch."""
    rests, branches = defaultdict(list), defaultdict(list)
    for name in sorted(names):
        first, dot, rest = name.partition(".")
        rests[first + dot].append(rest)
    for first, each in rests.items():
        branches[_pattern_for(each) if first.endswith(".") else "$"].append(re.escape(first))
    choices = (f"(?:{'|'.join(firsts)}){rest}" for rest, firsts in branches.items())
    return f"(?:{'|'.join(choices)})"


def load_without_cast(model: Any, names: Collection[str]) -> None:
    """Have `from_pretrained` hand over these tensors in the checkpoint's own dtype."""
    # Transformers tries every pattern on every tensor, so one for each name would be quadratic.
    stock, patterns = model._get_dtype_plan, [f"^{_pattern_for(names)}"] if names else []
    model._get_dtype_plan = lambda dtype: dict.fromkeys(patterns) | stock(dtype)


def on_loading_report(model: Any, receive: Callable[[Any], None]) -> None:
    """Have `from_pretrained` show which keys were missing or unexpected."""
    stock = model._adjust_missing_and_unexpected_keys

    def adjust(report: Any) -> None:
        stock(report)
        receive(report)

    model._adjust_missing_and_unexpected_keys = adjust


def forget_quantizer(model: Any) -> None:
    """Undo what loading through a quantizer leaves on a model, which makes `.half()` raise."""
    methods = "_get_dtype_plan", "_adjust_missing_and_unexpected_keys"
    for name in (*methods, "hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    for module in model.modules():
        if hasattr(module, "config"):
            vars(module.config).pop("quantization_config", None)
            vars(module.config).pop("transformers_weights", None)
