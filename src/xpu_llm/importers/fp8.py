"""FP8 codes with a scale for each matrix, row or block."""

from ..checkpoints.repository import Entries
from .layout import FLOATS_ONLY, Layout, Quantized, block_size, read_fp8
from .stored import Layer


def _block(entries: Entries) -> tuple[int | None, int | None]:
    """None for a whole axis."""
    implied = "tensor" if entries.values.get("weight_block_size") is None else "block"
    match entries.get(str, "weight_scale_method", default=implied):
        case "tensor":
            return None, None
        case "row":
            return 1, None
        case "block":
            return block_size(entries, "weight_block_size")
        case other:
            raise entries.unsupported(f"{other} scales", "tensor, row or block scales")


def _divides(entries: Entries) -> bool:
    """GPTQModel divides the codes by `weight_scale_inv`. Despite that name, the others multiply."""
    semantics = entries.get(str, "weight_scale_semantics")
    if semantics not in (None, "inverse"):
        raise entries.unsupported(f"{semantics} scales", "weight_scale_semantics inverse")
    return semantics is not None or "weight_scale_method" in entries.values


class Fp8(Layout):
    """The `fp8` method, as Transformers, AutoFP8 and GPTQModel write it."""

    markers = ("weight_scale_inv", "weight_scale")
    # After the first line, they describe what the tensors' dtypes and shapes tell.
    keys = """
        weight_block_size weight_scale_method weight_scale_semantics dynamic
        fmt format checkpoint_format scale_fmt expert_dtype store_dtype pack_dtype bits group_size
        sym desc_act weight_per_tensor is_checkpoint_fp8_serialized extra_config
        """

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        _block(entries)
        # GPTQModel's export quantizes weights alone.
        if not _divides(entries):
            self.notes.append(FLOATS_ONLY)

    def read(self, layer: Layer) -> Quantized:
        entries, (rows, columns) = self.entries_for(layer), layer.shape
        (height, width), divides = _block(entries), _divides(entries)
        part = "weight_scale_inv" if divides else layer.marker
        quantized = read_fp8(layer, part, (height or rows, width or columns))
        if divides:
            quantized.scales = quantized.scales.float().reciprocal()
        return quantized


class ModelOpt(Layout):
    """NVIDIA's Model Optimizer, with one scale for each matrix."""

    markers = ("weight_scale",)
    keys = """
        quant_algo config_groups group_size quant_library kv_cache_quant_algo
        kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
        """

    def __init__(self, entries: Entries) -> None:
        # hf_quant_config.json nests the keys that config.json has at the top.
        values = entries.values | entries.child("quantization").values | {"quantization": None}
        entries = Entries(values, entries.file)
        # Without an algorithm, only the KV cache is quantized.
        if (algorithm := entries.get(str, "quant_algo", default="FP8")) != "FP8":
            raise entries.unsupported(f"ModelOpt's {algorithm} weights", "its FP8 export")
        super().__init__(entries)
        self.notes.append(FLOATS_ONLY)

    def read(self, layer: Layer) -> Quantized:
        return read_fp8(layer, "weight_scale", layer.shape)
