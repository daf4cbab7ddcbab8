"""Writes a Qwen3.5 text model as a GGUF file, in the layout that llama.cpp's converter gives."""

import gguf
import torch

from to_gguf import finish, new_writer

_KEPT_IN_FLOAT32 = "ssm_conv1d.weight", "ffn_gate_inp.weight"
# In the dense architecture, projections of the same input are one matrix.
_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def _value_heads_tiled(name, weight, config):
    """Transformers puts a key head's value heads side by side. llama.cpp cycles over key heads."""
    heads = (
        config.linear_num_key_heads,
        config.linear_num_value_heads // config.linear_num_key_heads,
    )

    def tiled(rows):
        return rows.unflatten(0, (*heads, -1)).transpose(0, 1).flatten(0, 2)

    if name == "norm":
        return weight
    if name == "out_proj":
        return tiled(weight.T).T
    if name in ("in_proj_qkv", "conv1d"):
        first_value = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([weight[:first_value], tiled(weight[first_value:])])
    return tiled(weight)


def _converted(name, weight, config):
    if in_delta_net := name.partition(".linear_attn.")[2]:
        weight = _value_heads_tiled(in_delta_net.removesuffix(".weight"), weight, config)
    elif name.endswith("norm.weight"):
        weight = weight.float() + 1
    if name.endswith("A_log"):
        weight = -weight.float().exp()
    if ".experts." in name:
        name += ".weight"
    # The convolution and the shared expert's gate each have a dimension of 1.
    return name.replace("dt_bias", "dt_proj.bias"), weight.squeeze()


def write_f16(model, path):
    config, has_experts = model.config, hasattr(model.config, "num_experts")
    architecture = gguf.MODEL_ARCH.QWEN35MOE if has_experts else gguf.MODEL_ARCH.QWEN35
    writer = new_writer(path, gguf.MODEL_ARCH_NAMES[architecture], config)
    writer.add_tokenizer_model("none")
    writer.add_rope_dimension_sections([*model.model.rotary_emb.mrope_section, 0])
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    if has_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    else:
        writer.add_feed_forward_length(config.intermediate_size)

    names, tensors = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        name, weight = _converted(name, parameter.detach(), config)
        tensors[names.get_name(name, try_suffixes=[".weight", ".bias"])] = weight
    for layer, kind in enumerate(config.layer_types):
        if kind == "linear_attention" and not has_experts:
            for merged, parts in _MERGED.items():
                weights = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
                tensors[f"blk.{layer}.{merged}.weight"] = torch.cat(weights)
    for name, weight in tensors.items():
        is_kept = weight.ndim == 1 or name.endswith(_KEPT_IN_FLOAT32)
        writer.add_tensor(name, (weight.float() if is_kept else weight.half()).contiguous().numpy())
    finish(writer)
