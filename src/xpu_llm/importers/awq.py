"""AWQ's GEMM layout: each word holds codes of one input, for eight outputs."""

import torch
from torch import Tensor, nn

from ..checkpoints.repository import Entries
from .layout import WORDS, Layout, count, group_size
from .quantized import INTEGERS, Quantized, Reader
from .stored import FLOATS, Layer

# Where a word keeps each of its outputs: the even ones come first.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def _by_output(words: Tensor) -> Tensor:
    """From [anything, word] to uint8 [output, anything]."""
    shifts = words.new_tensor(_SHIFTS)[:, None]
    return (words.T.contiguous()[:, None] >> shifts).to(torch.uint8).flatten(0, 1) & 15


def _activation(layer: Layer) -> Layer | None:
    """In an MLP without a gate, AWQ divides the activation by what it multiplied the weight by."""
    rows, columns = layer.shape
    parent = layer.name.rpartition(".")[0]
    for activation in ("act", "gelu_impl"):
        sibling = Layer(layer.stored, f"{parent}.{activation}", "", "scales", layer.shape)
        # The MLP's first projection widens, and its second takes the activation.
        if sibling.peek("scales") is not None and columns > rows:
            return sibling
    return None


def awq_group(entries: Entries) -> int | None:
    if (bits := entries.need(int, "bits", "w_bit")) != 4:
        raise entries.unsupported(f"{bits}-bit AWQ", "a 4-bit checkpoint")
    return group_size(entries, "group_size", "q_group_size")


def read_awq(layer: Layer, entries: Entries) -> Reader:
    rows, columns = layer.shape
    if issubclass(layer.kind, nn.Embedding):
        raise layer.unsupported("is an embedding in AWQ's layout")
    group = awq_group(entries) or columns
    groups, width = count(columns, group), count(rows, 8)
    words = layer.take("qweight", WORDS, (columns, width))
    zero_words = layer.take("qzeros", WORDS, (groups, width))
    scales = layer.take("scales", FLOATS, (groups, rows))
    if activation := _activation(layer):
        divisors = activation.take("scales", FLOATS, (columns,))

    def codes(some: slice) -> Tensor:
        found = _by_output(words[:, some.start // 8 : count(some.stop, 8)])
        return found[some.start % 8 :][: some.stop - some.start]

    def read() -> Quantized:
        found = Quantized(INTEGERS, 4, codes, (1, group), scales.T, _by_output(zero_words)[:rows])
        if activation:
            found.column_scale = divisors.float().reciprocal()
            if not (divisors.isfinite() & found.column_scale.isfinite()).all():
                raise activation.damaged("scales", "holds a scale that is zero or not finite")
        return found

    return read


class Awq(Layout):
    markers = ("qweight",)
    # The zero points are stored in any case, and reordered columns would need a `g_idx`.
    keys = """
        bits w_bit group_size q_group_size version format checkpoint_format dynamic pack_dtype
        extra_config zero_point sym desc_act
        """

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        layout = entries.get(str, "version", "checkpoint_format", "format", default="gemm").lower()
        if entries.values.get("backend") == "llm-awq":
            layout = "llm-awq"
        if layout != "gemm":
            raise entries.unsupported(f"AWQ's {layout} layout", "the gemm layout")
        awq_group(entries)

    def read(self, layer: Layer) -> Reader:
        return read_awq(layer, self.entries_for(layer))
