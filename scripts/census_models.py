"""A tiny random model of any type that Transformers knows."""

import copy
import inspect
from itertools import cycle, islice

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from census_sizes import HEAD_DIM, NEVER_NONE, OVERRIDES, SIZES, TOWER_SIZES, VOCABULARY
from xpu_llm import internals

_KINDS_OF_LAYERS = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types")
_QUERIES_AND_KEYS = ("q_proj", "k_proj", "q_b_proj", "query", "key", "qkv", "c_attn")
# These are damped to the size of an embedding. If each branch drowned the residual, every layer
# would amplify rounding errors, as no trained model does.
_BRANCH_OUTPUTS = ("o_proj", "out_proj", "down_proj", "c_proj", "4h_to_h", "fc2", "output_linear")


def model_types():
    # Iterating over the public mapping would import every model.
    registered = transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(each.model_type for each in registered)})


def _entries(default, overrides, is_tower=False):
    """The arguments that make a tiny config of `default`'s class."""
    parameters = inspect.signature(type(default).__init__).parameters
    declared = {name: each.default for name, each in parameters.items()}
    sizes = SIZES | TOWER_SIZES if is_tower else SIZES
    entries = {
        name: sizes[name]
        for name, value in declared.items()
        if name in sizes and (value is not None or name in NEVER_NONE)
    }
    if "kv_lora_rank" in entries:
        entries["num_key_value_heads"] = entries["num_attention_heads"]
    elif "head_dim" in entries and {"hidden_size", "num_attention_heads"} <= declared.keys():
        # Where heads need not add up to the hidden size, they don't.
        width = declared["head_dim"] * declared["num_attention_heads"]
        entries["head_dim"] = HEAD_DIM if width == declared["hidden_size"] else 2 * HEAD_DIM
    special = (name for name in declared if name.endswith(("_token_id", "_token_index")))
    for index, name in enumerate(special):
        value = getattr(default, name, None)
        if isinstance(value, list) or (isinstance(value, int) and value >= VOCABULARY // 2):
            entries[name] = VOCABULARY - 1 - index
    layers = (entries | overrides).get("num_hidden_layers")
    for name in _KINDS_OF_LAYERS:
        kinds = dict.fromkeys(getattr(default, name, None) or ())
        if name in declared and layers and len(kinds) > 1:
            entries[name] = list(islice(cycle(kinds), layers))
    for name in type(default).sub_configs:
        if (inner := getattr(default, name, None)) is not None:
            tower = name.startswith(("vision", "audio", "vq"))
            entries[name] = _tiny_config(inner, overrides.pop(name, {}), tower)
    return entries | overrides


def _tiny_config(default, overrides, is_tower=False):
    if not isinstance(overrides, dict):
        return overrides
    own = OVERRIDES.get(default.model_type, {})
    merged = {
        name: own[name] | value if name in own and name in default.sub_configs else value
        for name, value in overrides.items()
    }
    return type(default)(**_entries(default, copy.deepcopy(own | merged), is_tower))


def _randomize(model):
    """Default weights hide faults: zero biases, unit norms and nearly uniform attention."""
    transposed = {id(each.weight) for each in model.modules() if isinstance(each, Conv1D)}
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point() or name in internals.unsaved_keys(model):
            continue
        noise = torch.randn(parameter.shape)
        if parameter.squeeze().ndim < 2 or any(word in name for word in ("norm", "bias", "A_log")):
            # Some gains are stored tiny, and multiplied up in the forward.
            size = 1 if "bias" in name else min(float(parameter.abs().mean()) or 1, 1)
            parameter.add_(noise * 0.2 * size)
            continue
        inputs = parameter.shape[0 if id(parameter) in transposed else -1]
        inputs = parameter[0].numel() if "conv" in name or parameter.ndim > 3 else inputs
        gain = 1.5 if any(word in name for word in _QUERIES_AND_KEYS) else 1
        if name.removesuffix(".weight").endswith(_BRANCH_OUTPUTS):
            gain = 0.25
        parameter.copy_(noise * gain / inputs**0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias")):
            buffer.normal_(std=0.1)


def tiny_model(
    model_type, *, auto=transformers.AutoModelForCausalLM, attn_implementation=None, **overrides
):
    """The same weights on every call. `overrides` go to the config, and dicts to sub-configs."""
    config = _tiny_config(transformers.AutoConfig.for_model(model_type), overrides)
    options = {"attn_implementation": attn_implementation} if attn_implementation else {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32, **options)
        _randomize(model)
    return model.eval()
