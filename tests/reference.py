"""The ops and formats in float64, written from the documentation and sharing no code with them."""

import numpy as np
import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


def weights_of(data, format, rows, columns):
    if not format.startswith("sym_int"):
        return data.double()
    tiles = data.numpy()
    row, column = np.ogrid[:rows, :columns]
    lane, inner = row % 16, column % 32

    def byte(offset):
        return tiles[row // 16, column // 32, offset].astype(np.int64)

    if format == "sym_int4":
        codes = (byte(inner // 8 * 64 + lane * 4 + inner % 4) >> (inner // 4 % 2 * 4) & 15) - 8
    else:
        codes = byte(inner // 4 * 64 + lane * 4 + inner % 4) - 128
    at = tiles.shape[2] - 32 + 2 * lane
    scales = (byte(at) | byte(at + 1) << 8).astype(np.uint16).view(np.float16)
    return torch.from_numpy(codes * scales.astype(np.float64))


def normalized(norm, x):
    x = x.double()
    if norm is None:
        return x
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    x = x if norm.weight is None else x * norm.weight.double()
    return x if norm.bias is None else x + norm.bias.double()


def columns_for(segment, x):
    x = x if segment.permutation is None else x[:, segment.permutation.long()]
    return x if segment.column_scale is None else x * segment.column_scale.double()


def int8_steps(x):
    """The size of an int8 step at each element."""
    blocks = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    steps = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-300)
    return steps.expand_as(blocks).flatten(1)[:, : x.shape[1]]


def linear(op, x, before, rounds_input):
    results = []
    for segment in op.segments:
        columns = columns_for(segment, normalized(op.norm, x))
        if rounds_input and segment.format.name.startswith("sym_int"):
            columns = (columns / int8_steps(columns)).round() * int8_steps(columns)
        y = columns @ weights_of(segment.data, segment.format.name, segment.rows, segment.columns).T
        results.append(y if segment.bias is None else y + segment.bias.double())
    activation = ACTIVATIONS[op.activation]
    y = activation(results[0]) * results[1] if op.gated else activation(torch.cat(results, 1))
    return {"store": y, "add": before + y, "multiply": before * y}[op.combine]


def rotated(heads, angles):
    """`heads` is [token, head, dim], and `angles` [token, cosines then sines]."""
    half = angles.shape[1] // 2
    turn = torch.complex(angles[:, None, :half].double(), angles[:, None, half:].double())
    pairs = torch.complex(heads[..., :half].double(), heads[..., half : 2 * half].double()) * turn
    return torch.cat([pairs.real, pairs.imag, heads[..., 2 * half :].double()], -1)


def attention(op, queries, keys, values, shown):
    """One sequence. All are [token, head, dim], and `shown` is [query or 1, key]."""
    group = op.heads.queries // op.heads.keys
    out = torch.zeros_like(queries, dtype=torch.float64)
    for i, query in enumerate(queries.double()):
        distance = len(keys) - len(queries) + i - torch.arange(len(keys))
        seen = shown[i % len(shown)] & (distance < (op.window or 2**31))
        seen &= (distance >= 0) | (not op.causal)
        k, v = (each[seen].repeat_interleave(group, 1) for each in (keys, values))
        weights = (torch.einsum("hd,khd->hk", query, k) * op.scale).softmax(-1)
        out[i] = torch.einsum("hk,khd->hd", weights, v)
    return out.flatten(1)
