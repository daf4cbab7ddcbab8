"""The rotated formats, and rounding with error feedback."""

import itertools

import pytest
import torch

from support import reference
from xpu_llm.backends import rounding
from xpu_llm.backends.cpu import supported_isas
from xpu_llm.quant import FORMATS
from xpu_llm.quant.calibration.budget import RELATIVE_ERRORS
from xpu_llm.quant.feedback import Feedback, Span

each_format = pytest.mark.parametrize("name", reference.ROTATED_LAYOUTS)


def relative_error(name, weight):
    decoded = FORMATS[name].decode(FORMATS[name].encode(weight), weight.shape[1])
    return float((decoded - weight).square().sum() / weight.square().sum())


@pytest.mark.parametrize("name", RELATIVE_ERRORS)
def test_the_budget_knows_each_formats_error(name):
    assert relative_error(name, torch.randn(64, 1024)) == pytest.approx(RELATIVE_ERRORS[name], 0.15)


@each_format
@pytest.mark.parametrize("kind", ["constant", "heavy tails", "tiny", "huge"])
def test_the_error_hardly_depends_on_the_weights(name, kind):
    weight = torch.randn(32, 256)
    weight = {
        "constant": 3 + weight / 20,
        "heavy tails": weight**3,
        "tiny": weight / 1e4,
        "huge": weight * 1e4,
    }[kind]
    assert relative_error(name, weight) < 1.3 * RELATIVE_ERRORS[name]


@each_format
@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("has_feedback", [False, True])
def test_native_rounding_finds_what_torch_finds(name, isa, has_feedback):
    book = FORMATS[name].codebook
    x, scales = torch.randn(70, 3, 32), (2 + torch.rand(70, 3, 4)) / book.levels[-1]
    scales[::2, :, 1], scales[5] = 0, 0
    factors = (torch.randn(3, 32, 32) / 5).triu(1) + torch.diag(torch.rand(32) + 0.5)
    given = book, x, scales, factors if has_feedback else None
    native, plain = rounding.round_natively(*given, isa), rounding.round_in_torch(*given)
    # Now and then two choices are equally good, and float error picks one.
    is_same = (native[0] == plain[0]).all(-1) & (native[1] == plain[1])
    assert is_same[scales.any(-1)].float().mean() > 0.98


def test_the_trellis_search_is_exact():
    """Only eight weights count, so all of their paths can be tried."""
    book, x = FORMATS["rot_tcq2"].codebook, 8 * torch.randn(20, 1, 32)
    factors = torch.diag(torch.where(torch.arange(32) < 8, 1, 1e-4))[None]
    codes, _ = rounding.round_blocks(book, x, torch.ones(20, 1, 1), factors)
    levels = torch.tensor(book.levels)
    bits = torch.tensor([(0, *each) for each in itertools.product((0, 1), repeat=9)])
    subsets = bits[:, 1:-1] + 2 * (bits[:, :-2] ^ bits[:, 2:])
    misses = (x[:, :, :8, None] - levels.view(2, 4).T[subsets]).square().amin(-1)
    found = (x - levels[codes.long()])[:, 0, :8].square().sum(1)
    torch.testing.assert_close(found, misses.sum(-1).amin(1), rtol=1e-4, atol=1e-3)


@each_format
@pytest.mark.parametrize("spans", [1, 2])
def test_feedback_moves_the_error_to_where_the_inputs_are_small(name, spans):
    format, weight, scale = FORMATS[name], torch.randn(37, 300), torch.rand(300) + 0.5
    x = torch.randn(2000, 10) @ torch.randn(10, 300) + torch.randn(2000, 300)
    parts = torch.nn.functional.pad(x, (0, 20)).chunk(spans, 1)
    hessians = [each.T @ each + torch.eye(each.shape[1]) for each in parts]
    feedback = Feedback(format, [Span.of(each) for each in hessians], scale)
    fed, plain = (
        (x @ (format.decode(encode(weight / scale), 300)[:37] * scale - weight).T).square().sum()
        for encode in (feedback.encode, format.encode)
    )
    assert fed < 0.35 * plain
