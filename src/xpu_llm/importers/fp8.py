"""FP8 codes with a scale for each matrix, row or block."""

from ..checkpoints.repository import Entries
from .layout import FLOATS_ONLY, Layout, block_size
from .quantized import Reader
from .small_floats import read_fp8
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
        if (experts := entries.get(str, "expert_dtype", default="fp8")) != "fp8":
            raise entries.unsupported(f"{experts} experts among FP8 weights", "a GGUF file")
        # GPTQModel's export quantizes weights alone.
        if not _divides(entries):
            self.notes.append(FLOATS_ONLY)

    def read(self, layer: Layer) -> Reader:
        entries, (rows, columns) = self.entries_for(layer), layer.shape
        (height, width), divides = _block(entries), _divides(entries)
        if layer.is_turned and height != 1:
            height, width = width, height
        part = "weight_scale_inv" if divides else layer.marker
        return read_fp8(layer, part, (height or rows, width or columns), divides)
