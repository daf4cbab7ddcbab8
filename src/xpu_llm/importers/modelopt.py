"""NVIDIA's Model Optimizer."""

from ..checkpoints.repository import Entries
from .known_keys import check_keys
from .layout import FLOATS_ONLY, Layout
from .quantized import Reader
from .small_floats import NV_BLOCK, read_fp8, read_nvfp4
from .stored import Layer

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
_FP8_BLOCK = 128


def _check_algorithm(entries: Entries) -> None:
    # Without an algorithm, only the KV cache is quantized.
    algorithm = entries.get(str, "quant_algo", default="FP8")
    if algorithm.upper() not in _ALGORITHMS:
        raise entries.unsupported(f"ModelOpt's {algorithm} weights", "its FP8 or NVFP4 export")
    wanted = NV_BLOCK[1] if "NVFP4" in algorithm else _FP8_BLOCK
    if (size := entries.get(int, "group_size") or wanted) != wanted and algorithm != "FP8":
        raise entries.unsupported(f"{algorithm} in blocks of {size}", f"blocks of {wanted}")


class ModelOpt(Layout):
    markers = ("weight_scale",)
    keys = """
        quant_algo config_groups group_size quant_library quantized_layers kv_cache_quant_algo
        kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
        """

    def __init__(self, entries: Entries) -> None:
        # hf_quant_config.json nests the keys that config.json has at the top.
        values = entries.values | entries.child("quantization").values | {"quantization": None}
        entries = Entries(values, entries.file)
        if values.get("quant_algo") != "MIXED_PRECISION":
            _check_algorithm(entries)
        layers = entries.child("quantized_layers")
        for each in map(layers.child, layers.values):
            _check_algorithm(each)
            check_keys(each, "quant_algo group_size")
        super().__init__(entries)
        self.notes.append(FLOATS_ONLY)

    def read(self, layer: Layer) -> Reader:
        """The tensors tell these algorithms apart."""
        if layer.peek("weight_scale_2") is not None:
            return read_nvfp4(layer, "weight", "weight_scale_2")
        scales, block = layer.peek("weight_scale"), layer.shape
        if scales is not None and scales.numel() > 1:
            is_by_row = scales.numel() == layer.shape[0] and scales.ndim < 4
            block = (1, layer.shape[1]) if is_by_row else (_FP8_BLOCK, _FP8_BLOCK)
        return read_fp8(layer, "weight_scale", block)
