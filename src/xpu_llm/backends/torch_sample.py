"""The sampling op, in plain PyTorch."""

import torch
from torch import Tensor

from . import ops
from .step import Step

_WORD = 0xFFFFFFFF
# Weights and shares are integers, so that no sum depends on its order.
_WEIGHT_BITS, _SHARE_BITS = 30, 24


def _mixed(x: Tensor) -> Tensor:
    for factor in (0x21F0AAAD, 0x735A2D97):
        x = (x ^ x >> 15) * factor & _WORD
    return x ^ x >> 15


def _share_of(total: Tensor, share: Tensor) -> Tensor:
    low = total & 2**_SHARE_BITS - 1
    return (total >> _SHARE_BITS) * share + (low * share >> _SHARE_BITS)


def _draw(scores: Tensor, best: Tensor, settings: dict[str, Tensor]) -> Tensor:
    ranked = scores.sort(descending=True).values

    def weights(values: Tensor, least: Tensor) -> Tensor:
        chances = ((values - best) / settings["temperature"]).exp().nan_to_num(0)
        return (chances * 2**_WEIGHT_BITS).long().where(values >= least, 0)

    width, top_k, top_p = scores.shape[1], settings["top_k"], settings["top_p"]
    least = ranked.gather(1, top_k.where(top_k > 0, width).clamp(max=width).long() - 1)
    sums = weights(ranked, least).cumsum(1)
    wanted = _share_of(sums[:, -1:], (top_p * 2**_SHARE_BITS).long())
    nucleus = ranked.gather(1, (sums < wanted).sum(1, keepdim=True).clamp(max=width - 1))
    least = least.maximum(nucleus).where(top_p < 1, least)
    least = least.maximum(best + settings["temperature"] * settings["min_p"].log()).minimum(best)

    chance = torch.zeros_like(wanted)
    for name in ("low_seed", "high_seed", "draws"):
        chance = _mixed(chance + settings[name].long() + 0x9E3779B9 & _WORD)
    sums = weights(scores, least).cumsum(1)
    return (sums <= _share_of(sums[:, -1:], chance >> 32 - _SHARE_BITS)).sum(1, keepdim=True)


def sample(op: ops.Sample, step: Step) -> None:
    buffers = step.buffers
    settings = dict(zip(ops.SAMPLING_SETTINGS, buffers[op.settings].split(1, 1), strict=True))
    scores = buffers[op.logits].to(getattr(torch, op.precision)).float()
    if op.mask is not None:
        scores = scores + buffers[op.mask]
    if op.counts is not None:
        counts, penalty = buffers[op.counts], settings["repetition_penalty"]
        scores = scores.where(
            counts == 0, torch.where(scores < 0, scores * penalty, scores / penalty)
        )
        cost = counts.floor() * settings["frequency_penalty"] + settings["presence_penalty"]
        scores = scores.where(counts < 1, scores - cost)
    best, tokens = scores.amax(1, keepdim=True), scores.argmax(1, keepdim=True)
    draws = (settings["temperature"] > 0) & best.isfinite()
    # Asking would make a GPU wait.
    if not scores.is_cpu or draws.any():
        tokens = _draw(scores, best, settings).where(draws, tokens)

    failure = torch.where(best.isnan(), ops.NOT_A_NUMBER, ops.NOTHING_ALLOWED)
    has_token = best > -torch.inf
    buffers[op.output].copy_(tokens.where(has_token, failure))
    tokens = tokens.where(has_token, 0)
    settings["draws"] += 1
    if op.counts is not None:
        buffers[op.counts].scatter_add_(1, tokens, has_token.float())
    if step.ids is not None:
        step.ids.copy_(tokens[:, 0])
