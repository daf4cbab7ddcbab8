"""The formats' layouts, and how well the quantizer rounds to them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import reference
from xpu_llm.backends import search, structs
from xpu_llm.backends.cpu import supported_isas
from xpu_llm.quant import CHOICES, FORMATS
from xpu_llm.quant.encoding import encode
from xpu_llm.quant.search import affine, symmetric

# Bits for each weight, and the most squared error on normal weights, as a share of their variance.
EXPECTED = {
    "rot_tcq2": (2.1875, 0.082),
    "rot_tcq3": (3.1875, 0.021),
    "rot_int4": (4.3125, 0.0067),
    "rot_int5": (5.3125, 0.00165),
    "rot_int6": (6.3125, 0.00042),
    "sym_int4": (4.5, 0.0067),
    "asym_int4": (5, 0.0049),
    "zp_int4": (4.625, 0.0068),
    "nf4": (4.5, 0.006),
    "fp4": (4.5, 0.0085),
    "iq4_nl": (4.5, 0.0055),
    "q4_k": (4.5, 0.0051),
    "sym_int5": (5.5, 0.00165),
    "asym_int5": (6, 0.0012),
    "q5_k": (5.5, 0.00132),
    "q6_k": (6.5625, 0.0003),
    "sym_int8": (8.5, 0.00003),
    "fp8_e4m3": (8.25, 0.0007),
    "fp8_e5m2": (8.25, 0.0027),
}
IMPORTED = {
    "zp_int4_g64": (4.3125, 0.0085),
    "zp_int4_g128": (4.1875, 0.0099),
    "nf4_g64": (4.25, 0.0072),
    "mxfp4": (4.25, 0.013),
    # Without a scale for the tensor, those of such small weights are subnormal.
    "nvfp4": (4.5, 0.0115),
    "q2_k": (2.625, 0.072),
    "q3_k": (3.5625, 0.021),
    "iq4_xs": (4.3125, 0.0056),
    "iq2_xxs": (2.0625, 0.118),
    "iq2_xs": (2.3125, 0.09),
    "iq2_s": (2.5625, 0.065),
    "iq3_xxs": (3.0625, 0.039),
    "iq3_s": (3.4375, 0.026),
}
each_format = pytest.mark.parametrize("name", EXPECTED)


def squared_error(values, weight, importance=1):
    return float(((values - weight).square() * importance).sum() / (weight**2 * importance).sum())


def test_every_format_has_kernels_a_reference_and_expectations():
    assert {*EXPECTED, *IMPORTED} == {*reference.LAYOUTS} == FORMATS.keys() - {"fp16", "bf16"}
    assert {*IMPORTED} == FORMATS.keys() - CHOICES.keys()
    assert {*structs.FORMATS} == {*FORMATS, "fp32"}


@each_format
@settings(max_examples=12)
@given(rows=st.integers(1, 40), columns=st.integers(1, 600), size=st.sampled_from([0, 0.1, 1, 1e4]))
def test_the_layout_is_as_documented(name, rows, columns, size):
    torch.manual_seed(0)
    format, weight = FORMATS[name], torch.randn(rows, columns) * size
    data = format.encode(weight)
    decoded = format.decode(data, columns)[:rows]
    assert data.shape == format.stored_shape(rows, columns)
    assert torch.equal(decoded, reference.weights_of(data, name, rows, columns).float())
    assert (decoded - weight).abs().max() <= 2.0 ** max(-2, 2 - format.bits) * weight.abs().max()
    codes, fields = format.unpack(data, columns)
    assert torch.equal(
        format.pack(codes[:, : columns + -columns % 32 * format.is_rotated], fields), data
    )


@pytest.mark.parametrize("name", EXPECTED | IMPORTED)
def test_size_and_error(name):
    format, weight = FORMATS[name], torch.randn(64, 1024) / 50
    bits, most = (EXPECTED | IMPORTED)[name]
    data = format.encode(weight)
    assert 8 * data.nbytes / weight.numel() == 8 * format.bytes_per_weight == bits
    assert squared_error(format.decode(data, 1024), weight) < most


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - reference.ROTATED_LAYOUTS.keys()))
@pytest.mark.parametrize("value", [1.0, -3.0])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_weights_far_from_zero(name, value, noise):
    weight = value + noise * torch.randn(16, 70)
    assert squared_error(FORMATS[name].decode(FORMATS[name].encode(weight), 70), weight) < 0.003


@pytest.mark.parametrize("name", ["sym_int4", "asym_int4", "nf4", "q4_k", "q6_k"])
def test_important_columns_are_rounded_better(name):
    format, weight = FORMATS[name], torch.randn(64, 512)
    importance = torch.where(torch.arange(512) % 16 == 0, 100.0, 1.0)
    plain, weighed = (format.decode(format.encode(weight, i), 512) for i in (None, importance))
    assert squared_error(weighed, weight, importance) < 0.6 * squared_error(
        plain, weight, importance
    )


def test_column_scales_keep_large_columns_from_spoiling_the_others():
    weight, small = torch.randn(64, 256), torch.arange(256) % 32 > 0
    weight[:, ~small] *= 20
    weight[:, 5] = 0
    plain, scaled = (
        encode("w", weight, FORMATS["sym_int4"], "auto", scales_columns=on).decode(torch.float32)
        for on in (False, True)
    )
    assert squared_error(scaled, weight, small) < 0.02 < 0.1 < squared_error(plain, weight, small)
    assert not scaled[:, 5].any()


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("name", ["sym_int4", "q6_k", "nf4", "fp4", "asym_int5"])
def test_the_native_search_finds_what_torch_finds(name, group, isa):
    levels = FORMATS[name].levels
    kind = (affine if name.startswith("asym") else symmetric)(levels)
    x, importance = torch.randn(37, 9, group), torch.rand(9, group)
    x[0], x[1] = 0, 2
    importance /= importance.sum(-1, keepdim=True)
    native, plain = (
        search.fit_natively(kind, x, importance, isa),
        search.fit_in_torch(kind, x, importance),
    )

    def errors(scale, minimum):
        scale, minimum = scale[..., None], minimum[..., None]
        values = levels.round_(search.divided(x - minimum, scale)) * scale + minimum
        return ((values - x).square() * importance).sum(-1)

    # Now and then two trials are equally good, and float error picks one.
    assert torch.isclose(native[0], plain[0], rtol=1e-4).float().mean() > 0.97
    torch.testing.assert_close(errors(*native).mean(), errors(*plain).mean(), rtol=2e-3, atol=0)
