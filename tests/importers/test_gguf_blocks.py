"""ggml's blocks in our formats, against what ggml itself makes of them."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from support import DATA
from xpu_llm import CheckpointError
from xpu_llm.importers.gguf import tensors
from xpu_llm.importers.gguf.header import Stored
from xpu_llm.importers.gguf.packing import read_packed
from xpu_llm.importers.gguf.views import Rows

BLOCKS = np.load(DATA / "ggml_blocks/blocks.npz")
NATIVE = ["Q2_K", "Q3_K", "IQ4_XS", "MXFP4", "NVFP4"]
NATIVE += ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def matrix_of(stored):
    return read_packed(Rows((stored,)))


@pytest.fixture
def stored(tmp_path):
    def write(name, blocks):
        if name not in Type.__members__:
            pytest.skip("this gguf package is older than the type")
        (count, size), path = gguf.GGML_QUANT_SIZES[Type[name]], tmp_path / "blocks"
        path.write_bytes(blocks.tobytes())
        return Stored(path, "w", Type[name], (len(blocks), blocks.shape[1] // size * count), 0)

    return write


@pytest.mark.parametrize("name", NATIVE)
def test_a_type_keeps_its_values_and_its_size(name, stored, runs):
    blocks, values = (np.tile(BLOCKS[key], (8, 1)) for key in (name, f"{name}.values"))
    matrix, values = matrix_of(tensor := stored(name, blocks)), torch.from_numpy(values)
    assert matrix.format.name == name.lower() and not tensors.notes_on([tensor])
    assert matrix.data.nbytes <= 1.05 * blocks.nbytes
    assert torch.equal(matrix.decode(torch.float32), values)
    assert torch.equal(matrix.lookup(torch.arange(16)), values)
    # One-hot inputs lose nothing to rounding.
    torch.testing.assert_close(matrix.multiply(torch.eye(512)).T, values, rtol=1e-5, atol=1e-7)
    assert runs.backends == {"cpu"}


@pytest.mark.parametrize("name", [*NATIVE, "TQ1_0", "TQ2_0"])
def test_any_bytes_mean_what_they_mean_to_ggml(name, stored):
    kind = stored(name, BLOCKS[name]).type
    blocks = torch.randint(256, (4096, gguf.GGML_QUANT_SIZES[kind][1]), dtype=torch.uint8).numpy()
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    # ggml's scales for NVFP4 are 7 bits wide.
    is_sound = (blocks[:, :4] < 255).all(1) & (peaks > 1e-30) & (peaks < 1e30)
    blocks = blocks[is_sound][:800].reshape(200, -1)
    decoded = matrix_of(stored(name, blocks)).decode(torch.float32)
    assert torch.equal(decoded, torch.from_numpy(gguf.dequantize(blocks, kind)))


@pytest.mark.parametrize(
    ("name", "loss", "note"),
    [
        ("TQ1_0", 0, "widened from TQ1_0 to q2_k, which takes 1.56 times"),
        ("TQ2_0", 0, "widened from TQ2_0 to q2_k, which takes 1.27 times"),
        ("IQ1_S", 0.05, "requantized from IQ1_S to q2_k, which takes 1.68 times"),
        ("IQ1_M", 0.06, "requantized from IQ1_M to q4_k, which takes 2.57 times"),
    ],
)
def test_a_smaller_type_says_what_it_grew_to(name, loss, note, stored):
    tensor, values = stored(name, BLOCKS[name]), torch.from_numpy(BLOCKS[f"{name}.values"])
    assert (matrix_of(tensor).decode(torch.float32) - values).norm() <= loss * values.norm()
    assert tensors.notes_on([tensor])[0].startswith(note)


@pytest.mark.parametrize(
    ("name", "at"), [("MXFP4", 0), ("NVFP4", 0), ("IQ2_S", 1), ("Q2_K", 83), ("IQ1_S", 1)]
)
def test_a_scale_that_is_no_number_is_refused(name, at, stored):
    blocks = BLOCKS[name].copy()
    blocks[1, at] = 255
    with pytest.raises(CheckpointError, match="holds NaN or infinity"):
        matrix_of(stored(name, blocks))
