"""Keeps huge channels of the keys from taking all the precision of 8-bit codes.

Some models, such as Qwen2, have a few channels that are hundreds of times the others, and nearly
constant. A cache stores `(key - center) / spread`, which leaves every other channel as it is.
"""

import torch
from torch import Tensor

# A profile from fewer tokens cannot tell a constant channel from a varying one.
ENOUGH_TOKENS = 32
_MOST_SAMPLES = 64
# Times the channel that three quarters of the head's do not exceed.
_OUTLIER = 5
# Rope turns a constant slowly into its partner channel. This power of its size leaves room for
# that, and costs little precision before then.
_DRIFT = 1 / 3


def profile_of(keys: Tensor) -> Tensor:
    """[center and spread, head, dim], from [sequence, head, token, dim]."""
    sequences, _, tokens, dim = keys.shape
    count = min(sequences * tokens, _MOST_SAMPLES)
    picks = torch.arange(count, device=keys.device) * (sequences * tokens) // count
    samples = keys.detach()[picks // tokens, :, picks % tokens].float().nan_to_num(0, 0, 0)

    # Medians, because a text's first token is often unlike all the others.
    def median(values: Tensor) -> Tensor:
        return values.sort(0).values[count // 2]

    typical = samples.abs().sort(-1).values[..., (3 * dim - 1) // 4, None]
    center, size = median(samples), median(samples.abs() / typical)
    pair = torch.maximum(size, size.roll(dim // 2, -1))
    spread = torch.maximum(median((samples - center).abs() / typical), pair**_DRIFT)
    is_outlier = (pair > _OUTLIER) & spread.isfinite()
    return torch.stack([torch.where(is_outlier, center, 0), torch.where(is_outlier, spread, 1)])
