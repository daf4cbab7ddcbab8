"""Tiny models whose recurrent state lasts."""

import torch

from census import tiny_model


def model_of(family, **config):
    model = tiny_model(family, **config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # A state that is forgotten at once would hide every fault.
            parameter.copy_(torch.linspace(-5, -1, parameter.numel()).view_as(parameter))
    return model
