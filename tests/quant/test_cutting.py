"""A part of a packed matrix or stack has the very values of the whole."""

import pytest
import torch

from xpu_llm.quant.cutting import cut
from xpu_llm.quant.encoding import encode
from xpu_llm.quant.formats import FORMATS

ROWS = {
    "whole tiles": [*range(32, 48), *range(16)],
    "single rows": [5, 40, 41, 7],
    "zeros": [*range(-16, 0), *range(16, 32)],
}


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS.keys())
def test_a_cut_keeps_its_values(format):
    weight = torch.randn(2, 48, 600, generator=torch.Generator().manual_seed(0))
    stack = encode("experts", weight, format, "torch", scales_columns=format.group_rows > 1)
    for whole in stack, stack.expert(1):
        values = whole.decode(torch.float32)
        for rows in map(torch.tensor, ROWS.values()):
            for columns in range(256), range(256, 600):
                expected = values[..., rows, columns.start : columns.stop] * (rows >= 0)[:, None]
                assert cut(whole, rows, columns).decode(torch.float32).equal(expected)
