"""The ops and formats in float64, written from the documentation and sharing no code with them."""

import gguf
import numpy as np
import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "sigmoid": F.sigmoid,
    "quick_gelu": lambda x: x / (1 + (-1.702 * x).exp()),
}


TABLES = {
    "nf4": [-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127],
    "fp4": [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12],
    "iq4_nl": [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
}
FP8_TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# Bits of a code, bytes of a block, bytes of a header, and blocks in a span.
LAYOUTS = {
    **dict.fromkeys(["sym_int4", *TABLES], (4, 288, 0, 1)),
    "asym_int4": (4, 320, 0, 1),
    "zp_int4": (4, 288, 64, 8),
    "q4_k": (4, 256, 256, 8),
    "sym_int5": (5, 352, 0, 1),
    "asym_int5": (5, 384, 0, 1),
    "q5_k": (5, 320, 256, 8),
    "q6_k": (6, 384, 288, 8),
    "sym_int8": (8, 544, 0, 1),
    **dict.fromkeys(FP8_TYPES, (8, 512, 64, 4)),
}
ROTATED_LAYOUTS = {
    "rot_tcq2": (2, 128, 96, 8),
    "rot_tcq3": (3, 192, 96, 8),
    "rot_int4": (4, 256, 160, 8),
    "rot_int5": (5, 320, 160, 8),
    "rot_int6": (6, 384, 160, 8),
}
TRELLIS_LEVELS = {
    "rot_tcq2": [-15, -8, -5, -1, 1, 5, 8, 15],
    "rot_tcq3": [-15, -11, -8, -7, -5, -4, -2, -1, 1, 2, 4, 5, 7, 9, 11, 15],
}
ROTATION = torch.tensor(
    [
        [(-1) ** (bin(c & k).count("1") + (0x4EB1877D >> c) % 2) / 64 for k in range(32)]
        for c in range(32)
    ],
    dtype=torch.float64,
)
IMPORTED_LAYOUTS = {
    "zp_int4_g64": (4, 256, 160, 8),
    "zp_int4_g128": (4, 256, 96, 8),
    "nf4_g64": (4, 256, 64, 4),
    "mxfp4": (4, 256, 64, 4),
    "nvfp4": (4, 256, 128, 4),
    "q2_k": (2, 128, 320, 8),
    "q3_k": (3, 192, 288, 8),
    "iq4_xs": (4, 256, 160, 8),
    "iq2_xxs": (2, 128, 32, 8),
    "iq2_xs": (2, 128, 160, 8),
    "iq2_s": (2, 128, 288, 8),
    "iq3_xxs": (3, 192, 32, 8),
    "iq3_s": (3, 192, 224, 8),
}
LAYOUTS |= ROTATED_LAYOUTS | IMPORTED_LAYOUTS
GRID_DIVISORS = {"iq2_xxs": 8, "iq2_xs": 8, "iq2_s": 8, "iq3_xxs": 4, "iq3_s": 1}
# bitsandbytes' table.
NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
]


def has_integer_levels(format):
    return format in LAYOUTS and format not in FP8_TYPES


def weights_of(data, format, rows, columns, as_integers=False):
    if format not in ROTATED_LAYOUTS:
        return stored_values(data, format, rows, columns, as_integers)
    blocks = stored_values(data, format, rows, columns + -columns % 32).view(rows, -1, 32)
    return (blocks @ ROTATION.T).flatten(1)[:, :columns]


def stored_values(data, format, rows, columns, as_integers=False):
    """`as_integers` gives those that multiply int8 inputs."""
    if format not in LAYOUTS:
        return data.double()
    bits, block_bytes, header_bytes, span = LAYOUTS[format]
    tiles = data.flatten(1).numpy()
    row, column = np.ogrid[:rows, :columns]
    lane, index, quad = row % 16, column // 32 % span, column % 32 // 4
    header = column // 32 // span * (header_bytes + span * block_bytes)
    block = header + header_bytes + index * block_bytes

    def byte(offset):
        return tiles[row // 16, offset].astype(np.int64)

    def number(run, dtype="<f2"):
        size = np.dtype(dtype).itemsize
        parts = np.stack([byte(run + size * lane + i) for i in range(size)], -1).astype(np.uint8)
        return parts.view(dtype)[..., 0].astype(np.float64)

    def own_byte(runs, i):
        return byte(runs + i // 4 * 64 + 4 * lane + i % 4)

    def own_nibble(run, i):
        return own_byte(run, i // 2) >> 4 * (i % 2) & 15

    def on_grid():
        kind = getattr(gguf.quants, format.upper())
        kind.init_grid()
        width, signs = kind.grid_shape[1], block + 64 * (bits - 1)
        i, top = column % 32 // width, own_nibble(signs, 7)
        if format.endswith("xxs"):
            steps, high = top, 0
        elif format == "iq2_xs":
            steps, high = own_nibble(header + 32, column % 256 // 16), top >> i & 1
        elif format == "iq2_s":
            steps = own_nibble(header + 32, column % 256 // 16)
            high = own_byte(header + 160, index) >> 2 * i & 3
        else:
            steps, high = own_nibble(header + 32, index), own_byte(header + 96, index) >> i & 1

        def sign(j):
            return own_byte(signs, j % 4) >> quad // 2 + j // 4 * 4 & 1

        negative = sign(column % 8)
        if format.endswith("xs"):
            negative = np.where(column % 8 == 7, sum(map(sign, range(7))) % 2, negative)
        magnitude = kind.grid[0, 0][own_byte(block, i) + 256 * high, column % width]
        scale = number(header) * (2 * steps + 1) / GRID_DIVISORS[format]
        return scale * magnitude * (1 - 2 * negative)

    def on_trellis():
        place = column % 4 * 8 + column % 8 // 4 * 4 + column % 32 // 8

        def bit(word, at):
            inside = np.clip(at, 0, 31)
            return (own_byte(block + 64 * word, inside // 8) >> inside % 8 & 1) * (inside == at)

        code = bit(0, place) + 2 * (bit(0, place - 1) ^ bit(0, place + 1))
        if bits == 2:
            code += 4 * bit(1, place ^ 2)
        else:
            code += 4 * bit(1 + place % 2, (place & ~1) ^ 2) + 8 * bit(
                1 + place % 2, (place | 1) ^ 2
            )
        steps = 2 * own_nibble(header + 32, index) + 1
        return number(header) * steps * np.array(TRELLIS_LEVELS[format])[code]

    if format in TRELLIS_LEVELS:
        return torch.from_numpy(on_trellis())
    if format in GRID_DIVISORS:
        return torch.from_numpy(on_grid())
    if bits == 8:
        code = own_byte(block, column % 32)
    elif bits == 2:
        code = own_byte(block, quad // 4 * 4 + column % 4) >> 2 * (quad % 4) & 3
    elif bits == 3:
        nibbles = [own_byte(block, 4 * w + column % 4) >> 4 * (quad % 2) for w in range(3)]
        last = sum((nibble >> 3 & 1) << w for w, nibble in enumerate(nibbles))
        code = np.choose(quad // 2, [*nibbles, last]) & 7
    else:
        code = own_byte(block, quad // 2 * 4 + column % 4) >> 4 * (quad % 2) & 15
    if bits in (5, 6):
        place = quad * (bits - 4)
        high = own_byte(block + 256, place // 8 * 4 + column % 4) >> place % 8
        code |= (high & 2 ** (bits - 4) - 1) << 4

    after = block + 64 * bits
    if format in FP8_TYPES:
        levels = torch.from_numpy(code).byte().view(FP8_TYPES[format]).double().numpy()
        weights = number(header, "<f4") * levels
    elif format in TABLES:
        weights = number(after) * np.array(TABLES[format])[code]
    elif format.startswith("sym_"):
        weights = number(after) * (code - 2 ** (bits - 1))
    elif format.startswith("asym_"):
        weights = number(after) * code + number(after + 32)
    elif format == "zp_int4":
        weights = number(after) * (code - own_nibble(header, index))
    elif format.startswith("zp_int4_g"):
        group = column % 256 // int(format.removeprefix("zp_int4_g"))
        zeros = number(header + header_bytes - 32, "<u2").astype(np.int64)
        weights = number(header + 32 * group) * (code - (zeros >> 4 * group & 15))
    elif format == "nf4_g64":
        table = np.array(TABLES["nf4"]) / 127 if as_integers else np.array(NF4)
        weights = number(header + 32 * (index // 2)) * table[code]
    elif format == "mxfp4":
        exponent = own_byte(header, index)
        weights = (exponent > 0) * 2.0 ** (exponent - 128) * np.array(TABLES["fp4"])[code]
    elif format == "nvfp4":
        scale = torch.from_numpy(own_byte(header, column % 128 // 16)).byte()
        weights = (
            scale.view(torch.float8_e4m3fn).double().numpy() * np.array(TABLES["fp4"])[code] / 2
        )
    elif format == "q2_k":
        both = own_byte(header + 64, column % 256 // 16)
        weights = number(header) * (both & 15) * code - number(header + 32) * (both >> 4)
    elif format == "iq4_xs":
        steps = own_byte(header + 32, index) - 128
        weights = number(header) * steps * np.array(TABLES["iq4_nl"])[code]
    elif format in ROTATED_LAYOUTS:
        weights = number(header) * (own_byte(header + 32, index) - 128) * (code - 2 ** (bits - 1))
    elif format in ("q3_k", "q6_k"):
        steps = own_byte(header + 32, column % 256 // 16) - 128
        weights = number(header) * steps * (code - 2 ** (bits - 1))
    else:
        both = own_byte(header + 64, index)
        minimum = both >> 6 << 4 | own_nibble(header + 192, index)
        weights = number(header) * (both & 63) * code - number(header + 32) * minimum
    return torch.from_numpy(weights)


def normalized(norm, x):
    x = x.double()
    if norm is None:
        return x
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    x = x if norm.weight is None else x * (norm.weight.double() + norm.weight_offset)
    return x if norm.bias is None else x + norm.bias.double()


def columns_for(segment, x):
    x = x if segment.permutation is None else x[:, segment.permutation.long()]
    x = x if segment.column_scale is None else x * segment.column_scale.double()
    if segment.format.name not in ROTATED_LAYOUTS:
        return x
    return (F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32)) @ ROTATION).flatten(1)


def int8_steps(x):
    """The size of an int8 step at each element."""
    blocks = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    steps = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-300)
    return steps.expand_as(blocks).flatten(1)[:, : x.shape[1]]


def remainders(x):
    """What rounding leaves of the blocks that are 12 times the first 32 blocks' geometric mean."""
    steps = int8_steps(x)
    logs = steps[:, ::32][:, :32].float().view(torch.int32) >> 8
    typical = (logs.sum(1) // logs.count_nonzero(1).clamp_min(1) << 8).int().view(torch.float32)
    is_outlier = (steps > 12 * typical[:, None]) & (typical[:, None] > 0)
    return (x - rounded(x)).where(is_outlier, 0)


def rounded(x):
    return (x / int8_steps(x)).round() * int8_steps(x)


def in_16_bits(x, format):
    """The digits of the XMX kernels' inputs, which are scaled so that range is no concern."""
    fraction, exponent = x.frexp()
    return (
        fraction.to(torch.bfloat16 if format == "bf16" else torch.float16).double().ldexp(exponent)
    )


def linear(op, x, before, rounds_input):
    results = []
    for segment in op.segments:
        columns = columns_for(segment, normalized(op.norm, x))
        if rounds_input == "to 16 bits":
            columns = in_16_bits(columns, segment.format.name)
        elif rounds_input and has_integer_levels(segment.format.name):
            columns = rounded(columns) + rounded(remainders(columns))
        sizes = segment.rows, columns.shape[1]
        y = columns @ stored_values(segment.data, segment.format.name, *sizes, rounds_input).T
        results.append(y if segment.bias is None else y + segment.bias.double())
    activation = ACTIVATIONS[op.activation]
    y = activation(results[0]) * results[1] if op.gated else activation(torch.cat(results, 1))
    y = y * op.scale
    return {"store": y, "add": before + y, "multiply": before * y}[op.combine]


def rotated(heads, angles, interleaved=False):
    """`heads` is [token, head, dim], and `angles` [token, cosines then sines]."""
    half, out = angles.shape[1] // 2, heads.double().clone()
    real = 2 * torch.arange(half) if interleaved else torch.arange(half)
    imaginary = real + (1 if interleaved else half)
    turn = torch.complex(angles[:, None, :half].double(), angles[:, None, half:].double())
    pairs = torch.complex(out[..., real], out[..., imaginary]) * turn
    out[..., real], out[..., imaginary] = pairs.real, pairs.imag
    return out


def split_heads(rows, heads):
    """The queries, keys and values in rows of a qkv buffer, each as [token, head, dim]."""
    group = heads.queries // heads.keys
    kinds = "q" * heads.queries + "k" * heads.keys + "v" * heads.keys
    kinds = ("q" * group + "kv") * heads.keys if heads.grouped else kinds
    every = rows.unflatten(1, (-1, heads.dim))
    return [every[:, [i for i, kind in enumerate(kinds) if kind == each]] for each in "qkv"]


def pattern_shows(blocks, head, query_position, key_positions):
    own, other = query_position // blocks.size, key_positions // blocks.size
    return (own - other < blocks.local) | (
        (other + (blocks.first_head + head) * blocks.head_step + 1) % blocks.stride == 0
    )


def attention(op, queries, keys, values, shown, positions):
    """One sequence. All are [token, head, dim], and `shown` is [query or 1, key]."""
    group = op.heads.queries // op.heads.keys
    out = torch.zeros_like(queries, dtype=torch.float64)
    for i, query in enumerate(queries.double()):
        place = len(keys) - len(queries) + i
        distance = place - torch.arange(len(keys))
        seen = shown[i % len(shown)] & (distance < (op.window or 2**31))
        seen &= (distance >= 0) | (not op.causal)
        k, v = (each[seen].repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("hd,khd->hk", query, k) * op.scale
        if op.softcap:
            scores = op.softcap * (scores / op.softcap).tanh()
        if op.slopes is not None:
            scores += op.slopes.double()[:, None] * (positions[seen] - positions[place])
        if op.blocks:
            head = torch.arange(len(query))[:, None]
            shows = pattern_shows(op.blocks, head, positions[place], positions[seen])
            scores, v = scores.where(shows, -torch.inf), v.where(shows.T[..., None], 0)
        if op.sinks is not None:
            scores = torch.cat([scores, op.sinks.double()[:, None]], 1)
        weights = scores.softmax(-1)[:, : len(v)].nan_to_num(0)
        out[i] = torch.einsum("hk,khd->hd", weights, v)
    return out.flatten(1)


def causal_conv(op, past, x):
    """One sequence: `past` is [channel, token], and `x` [token, channel]."""
    every, taps = torch.cat([past.double().T, x.double()]), op.weight.shape[1]
    ends = range(past.shape[1] + 1, len(every) + 1)
    y = torch.stack([(every[end - taps : end] * op.weight.double().T).sum(0) for end in ends])
    y = y if op.bias is None else y + op.bias.double()
    return ACTIVATIONS[op.activation](y), every[len(x) :].T


def delta_rule(op, state, qkv, gates):
    """One sequence's outputs, and its state before each token and after the last."""
    heads, states, outputs = op.heads, [state.double()], []
    width = heads.keys * heads.key_dim
    for row, b, a in zip(
        qkv.double(), *gates.double().tensor_split([heads.values], 1), strict=True
    ):
        q, k = (
            row[: 2 * width]
            .view(2, heads.keys, -1)
            .repeat_interleave(heads.values // heads.keys, 1)
        )
        q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        rate, a = op.a_log.double().exp()[:, None], (a + op.dt_bias.double()).view(heads.values, -1)
        power = (
            op.lowest_decay / (1 + (-rate * a).exp())
            if op.lowest_decay
            else -rate * (1 + a.exp()).log()
        )
        s = states[-1] * power.exp()[..., None]
        wrong = row[2 * width :].view(heads.values, -1) - torch.einsum("hk,hkv->hv", k, s)
        states.append(s + torch.einsum("hk,hv,h->hkv", k, wrong, op.beta_scale * b.sigmoid()))
        outputs.append(torch.einsum("hk,hkv->hv", q, states[-1]).flatten() / heads.key_dim**0.5)
    return torch.stack(outputs), states


def selective_scan(op, state, xbc, steps):
    """Like `delta_rule`."""
    heads, states, outputs = op.heads, [state.double()], []
    for row, dt in zip(xbc.double(), steps.double(), strict=True):
        x = row[: heads.width].view(heads.count, -1)
        b, c = (
            row[heads.width :]
            .view(2, heads.groups, -1)
            .repeat_interleave(heads.count // heads.groups, 1)
        )
        dt = (1 + (dt + op.dt_bias.double()).exp()).log()
        decay = (-dt * op.a_log.double().exp()).exp()
        states.append(states[-1] * decay[:, None, None] + torch.einsum("h,hp,hn->hpn", dt, x, b))
        y = torch.einsum("hpn,hn->hp", states[-1], c) + op.skip.double()[:, None] * x
        outputs.append(y.flatten())
    return torch.stack(outputs), states


def chances(scores, temperature, top_k, top_p, min_p):
    """Of each token, where filters keep all that tie."""
    scores = scores.double()
    if 0 < top_k < len(scores):
        scores = scores.where(scores >= scores.topk(int(top_k)).values[-1], -torch.inf)
    p = (scores / temperature).softmax(0)
    levels, level_of = p.unique(return_inverse=True)
    masses = torch.zeros_like(levels).index_add(0, level_of, p)
    above = (masses.sum() - masses.cumsum(0))[level_of]
    p = p.where((p == p.max()) | ((above < top_p) & (p >= min_p * p.max())), 0)
    return p / p.sum()


def uniform(*words):
    """The sampler's number from 0 to 1, for the two halves of a seed and the count of draws."""
    x = 0
    for word in words:
        x = (x + int(word) + 0x9E3779B9) % 2**32
        x = (x ^ x >> 15) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        x ^= x >> 15
    return (x >> 8) / 2**24
