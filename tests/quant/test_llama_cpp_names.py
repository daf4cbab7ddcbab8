"""llama.cpp's names as `low_bit`."""

import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from support import tiny
from xpu_llm import explain, optimize_model
from xpu_llm.importers.gguf.blocks import REPACKED
from xpu_llm.quant.formats import chosen_format


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q6_K", "IQ4_NL", "F16"])
def test_a_name_means_the_format_that_holds_such_a_file(name):
    kind, format = GGMLQuantizationType[name], chosen_format(name)
    weights, size = GGML_QUANT_SIZES[kind]
    assert format.bytes_per_weight == pytest.approx(size / weights)
    assert name == "F16" or REPACKED[kind][0] == format.name


@pytest.mark.parametrize(("name", "is_mixed"), [("Q4_K_M", True), ("q4_k_s", False)])
def test_the_medium_mix_has_mixed_precision(name, is_mixed):
    formats = explain(optimize_model(tiny(), name)).formats
    assert formats == explain(optimize_model(tiny(), "q4_k", mixed_precision=is_mixed)).formats
    assert formats != explain(optimize_model(tiny(), "q4_k", mixed_precision=not is_mixed)).formats


def test_every_type_of_file_works_or_gets_the_nearest_named():
    for name in (each.name[7:] for each in LlamaFileType if each.name.startswith("MOSTLY_")):
        try:
            chosen_format(name)
        except ValueError as error:
            assert "the nearest" in str(error)
    with pytest.raises(ValueError, match=r"makes: 4\.0, in bits a weight"):
        optimize_model(tiny(), "Q3_K_M")
    with pytest.raises(ValueError, match="makes: q4_k_m"):
        optimize_model(tiny(), {"*": "UD-Q4_K_XL"})
