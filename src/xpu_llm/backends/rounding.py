"""Rounds blocks of weights with error feedback, to plain levels or along a trellis.

Each weight's target moves by the errors of those before it in its block, as in GPTQ. Several scales
are tried, and the one with the least loss wins. Like the scale search, this has a native version.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import cpu
from .boundary.checks import address_of
from .ops import BLOCK
from .search import divided

_STATES = 4


@dataclass(frozen=True)
class Codebook:
    levels: tuple[int, ...]
    """Ascending. A code is an index into these. Without a trellis, they have no gaps."""
    is_trellis: bool
    """Whether bit 1 of each code is the XOR of bit 0 of its two neighbours, which is Ungerboeck's
    code of four states. A state is bit 0 of the code before, and then that of the code to come."""


def _plain(levels: Tensor, x: Tensor, shifts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    targets, loss = x.clone(), torch.zeros_like(x[..., 0])
    codes = torch.empty_like(x, dtype=torch.uint8)
    for n in range(BLOCK):
        code = (targets[..., n] - levels[0]).round_().clamp_(0, len(levels) - 1)
        chosen = code + levels[0]
        loss += weights[..., n] * (targets[..., n] - chosen).square()
        targets += (x[..., n] - chosen)[..., None] * shifts[..., n, :]
        codes[..., n] = code
    return codes, loss


def _viterbi(levels: Tensor, x: Tensor, shifts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each surviving path carries the targets that its own errors have moved."""
    states = torch.arange(_STATES, device=x.device)
    origins = torch.stack([states >> 1, states >> 1 | 2], 1)
    subsets = 2 * (origins >> 1 ^ states[:, None] & 1) + (origins & 1)
    choices = levels.view(-1, 4).T[subsets]
    targets = x[..., None, :].repeat_interleave(_STATES, -2)
    codes = torch.zeros_like(targets, dtype=torch.uint8)
    loss = torch.where(states < 2, 0, torch.inf).expand(*x.shape[:-1], -1)
    for n in range(BLOCK):
        distance, upper = (targets[..., n][..., origins, None] - choices).abs_().min(-1)
        branches = loss[..., origins] + weights[..., n, None, None] * distance.square_()
        loss, branch = branches.min(-1, keepdim=True)
        loss, origin = loss[..., 0], 2 * branch + origins[:, :1]
        code = (4 * upper + subsets).gather(-1, branch)
        targets, codes = (each.take_along_dim(origin, -2) for each in (targets, codes))
        targets += (x[..., n, None, None] - levels[code]) * shifts[..., None, n, :]
        codes[..., n] = code[..., 0]
    loss, end = loss[..., ::2].min(-1)
    return codes.take_along_dim(2 * end[..., None, None], -2)[..., 0, :], loss


def round_in_torch(
    codebook: Codebook, x: Tensor, scales: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    factors = torch.eye(BLOCK, device=x.device)[None] if factors is None else factors
    pivots = factors.diagonal(dim1=1, dim2=2)[:, None]
    shifts = (factors / pivots).triu(1)[:, None]
    units = divided(x[:, :, None], scales[..., None]).nan_to_num_(0)
    method = _viterbi if codebook.is_trellis else _plain
    codes, loss = method(x.new_tensor(codebook.levels), units, shifts, pivots.square())
    best = torch.where(scales == 0, torch.inf, loss * scales.square()).argmin(-1)
    return codes.take_along_dim(best[..., None, None], -2)[:, :, 0], best.to(torch.uint8)


def round_natively(
    codebook: Codebook, x: Tensor, scales: Tensor, factors: Tensor | None, isa: str | None = None
) -> tuple[Tensor, Tensor]:
    rows, blocks, trials = scales.shape
    is_square = factors is None or factors.shape == (blocks, BLOCK, BLOCK)
    if x.shape != (rows, blocks, BLOCK) or not is_square:
        raise ValueError(f"Cannot round {list(x.shape)} with {list(scales.shape)} scales.")
    x, scales = (each.to("cpu", torch.float32).contiguous() for each in (x, scales))
    factors = None if factors is None else factors.to("cpu", torch.float32).contiguous()
    levels = x.new_tensor(codebook.levels)
    codes, best = (x.new_empty(size, dtype=torch.uint8) for size in (x.shape, (rows, blocks)))
    tensors = x, scales, factors, levels, codes, best
    addresses = [0 if each is None else address_of(each) for each in tensors]
    cpu.round_blocks(isa, *addresses, rows, blocks, trials, len(levels), codebook.is_trellis)
    return codes, best


def round_blocks(
    codebook: Codebook, x: Tensor, scales: Tensor, factors: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The codes of [row, block, weight] floats, and which of [row, block, trial] scales they have.

    A block's loss is `|errors @ factors[block]|²`, for an upper triangular factor.
    """
    if type(x) is Tensor and x.is_cpu and cpu.is_available():
        return round_natively(codebook, x, scales, factors)
    return round_in_torch(codebook, x, scales, factors)
