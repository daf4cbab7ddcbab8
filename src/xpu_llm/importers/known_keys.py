"""The keys of a quantization config that are known not to change what the stored tensors mean.

A reader names the keys that it acts on. Any key beyond both is taken to change the weights.
"""

from ..checkpoints.repository import Entries

_HARMLESS = {
    # Who wrote the file, and which modules it holds as floats, as its tensors show too.
    "names": """
        quant_method method provider producer meta model_name_or_path model_file_base_name
        modules_to_not_convert modules_to_convert ignore ignored_layers exclude_modules lm_head
        lm_head_quantized block_name_to_quantize modules_in_block_to_quantize quant_block_list
        to_quant_block_names supported_types
        """,
    # How the codes were searched for: GPTQ's options, and then AutoRound's.
    "calibration": """
        dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs calibration
        module_name_preceding_first_block damp_percent damp_auto_increment true_sequential
        static_groups act_group_aware mse hessian gptaq foem v2 v2_alpha fallback failsafe smooth
        smoother pack_impl
        autoround_version model_free amp iters lr minmax_lr seqlen nsamples n_samples train_bs
        scale_dtype data_type gradient_accumulate_steps low_gpu_mem_usage enable_quanted_input
        enable_minmax_tuning enable_norm_bias_tuning use_quant_input
        """,
    # Which kernels another runtime should use.
    "runtime": """
        backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse
        fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference
        """,
    # Activations and the KV cache, which we keep more exactly.
    "activations": """
        activation activation_scheme act_per_tensor act_bits act_data_type act_dynamic act_sym
        act_group_size attention_input_activations kv_cache_scheme static_kv_dtype
        static_kv_granularity static_attention_dtype static_attention_granularity
        """,
}
_KEYS = {key for keys in _HARMLESS.values() for key in keys.split()}


def check_keys(entries: Entries, known: str) -> None:
    """`known` has spaces between its keys. An option that is null, false or empty is off."""
    for key in sorted(entries.values.keys() - set(known.split()) - _KEYS):
        value = entries.values[key]
        if value is not False and value not in (None, "", [], {}):
            raise ValueError(
                f"{entries.file} sets {key} to {value!r:.60}, which may change the weights, and "
                "which xpu_llm does not apply. Use the model's float checkpoint with "
                "load_in_low_bit, or remove the key if it only records how the file was made."
            )
