"""Write blocks.npz: for each type, rows that ggml has quantized, and what it makes of them again.

    python tests/data/ggml_blocks/remake.py DIR/lib/libggml-base.so

DIR comes from `micromamba create -p DIR -c conda-forge llama.cpp`. This file is from build b9222.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

TYPES = "q2_K q3_K iq4_xs mxfp4 nvfp4 iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq1_s iq1_m tq1_0 tq2_0"
ROWS, COLUMNS = 2, 512


def main():
    ggml, random, arrays = ctypes.CDLL(sys.argv[1]), np.random.default_rng(0), {}
    weights = (random.standard_t(8, (ROWS, COLUMNS)) / 20).astype(np.float32)
    importance = random.lognormal(size=COLUMNS).astype(np.float32)
    sizes = [ctypes.c_int64(each) for each in (0, ROWS, COLUMNS)]
    for name in TYPES.split():
        kind = Type[name.upper()]
        count, size = GGML_QUANT_SIZES[kind]
        blocks, values = np.zeros((ROWS, COLUMNS // count * size), np.uint8), np.zeros_like(weights)
        ggml.ggml_quantize_chunk(
            int(kind), weights.ctypes, blocks.ctypes, *sizes, importance.ctypes
        )
        dequantize = getattr(ggml, f"dequantize_row_{name}")
        dequantize(blocks.ctypes, values.ctypes, ctypes.c_int64(values.size))
        assert np.linalg.norm(values - weights) < 0.9 * np.linalg.norm(weights), name
        arrays |= {kind.name: blocks, f"{kind.name}.values": values}
    np.savez_compressed(Path(__file__).with_name("blocks.npz"), **arrays)


if __name__ == "__main__":
    main()
