"""AWQ's GEMM layout: each word holds codes of one input, for eight outputs."""

import torch
from torch import Tensor, nn

from ..checkpoints.repository import Entries
from .layout import WORDS, Layout, Quantized, count, group_size
from .stored import FLOATS, Layer

# Where a word keeps each of its outputs: the even ones come first.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def _by_output(words: Tensor) -> Tensor:
    """From [anything, word] to uint8 [output, anything]."""
    shifts = words.new_tensor(_SHIFTS)[:, None]
    return (words.T.contiguous()[:, None] >> shifts).to(torch.uint8).flatten(0, 1) & 15


def _activation_scales(layer: Layer) -> Tensor | None:
    """In an MLP without a gate, AWQ divides the activation by what it multiplied the weight by."""
    rows, columns = layer.shape
    parent = layer.name.rpartition(".")[0]
    for activation in ("act", "gelu_impl"):
        sibling = Layer(layer.stored, f"{parent}.{activation}", "", layer.module, "scales")
        scales = sibling.peek("scales")
        # The MLP's first projection widens, and its second takes the activation.
        if scales is not None and columns > rows:
            scales = sibling.take("scales", FLOATS, (columns,)).float()
            if not (scales.isfinite() & scales.reciprocal().isfinite()).all():
                raise sibling.damaged("scales", "holds a scale that is zero or not finite")
            return scales
    return None


def _group(entries: Entries) -> int | None:
    if (bits := entries.need(int, "bits", "w_bit")) != 4:
        raise entries.unsupported(f"{bits}-bit AWQ", "a 4-bit checkpoint")
    return group_size(entries, "group_size", "q_group_size")


class Awq(Layout):
    markers = ("qweight",)
    # The zero points are stored in any case, and reordered columns would need a `g_idx`.
    keys = """
        bits w_bit group_size q_group_size version format checkpoint_format dynamic pack_dtype
        zero_point sym desc_act
        """

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        layout = entries.get(str, "version", "checkpoint_format", "format", default="gemm").lower()
        if entries.values.get("backend") == "llm-awq":
            layout = "llm-awq"
        if layout != "gemm":
            raise entries.unsupported(f"AWQ's {layout} layout", "the gemm layout")
        _group(entries)

    def read(self, layer: Layer) -> Quantized:
        rows, columns = layer.shape
        if isinstance(layer.module, nn.Embedding):
            raise layer.unsupported("is an embedding in AWQ's layout")
        group = _group(self.entries_for(layer)) or columns
        groups, width = count(columns, group), count(rows, 8)
        words = layer.take("qweight", WORDS, (columns, width))
        zero_words = layer.take("qzeros", WORDS, (groups, width))

        def codes(some: slice) -> Tensor:
            found = _by_output(words[:, some.start // 8 : count(some.stop, 8)])
            return found[: some.stop - some.start]

        return Quantized(
            "sym_int4",
            codes,
            (1, group),
            layer.take("scales", FLOATS, (groups, rows)).T,
            lambda: _by_output(zero_words)[:rows],
            input_divisors=_activation_scales(layer),
        )
