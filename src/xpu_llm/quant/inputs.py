"""What calibration has measured of one weight's inputs."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .feedback import Span

# With this many tokens for each column of a span, half of a correlation is trusted.
_TOKENS_FOR_HALF = 3.5
# Text that the model meets later is never quite like the calibration's.
_LEAST_SHRINKAGE = 0.05
# Shares of the median and the mean variance. A neuron that one text leaves quiet, another does not.
_DAMPING = 0.3, 0.02


@dataclass(frozen=True)
class Inputs:
    """The Hessian of a linear's squared error, in spans of columns along its diagonal.

    Where each expert has inputs of its own, every field starts with an axis of experts.
    """

    squares: Tensor
    """The mean square of each input: llama.cpp's imatrix."""
    deviations: Tensor
    """[span, column] root mean squares, in which the huge inputs of attention sinks are capped."""
    correlations: Tensor
    """[span, column, column], in float16."""
    tokens: Tensor

    def of_expert(self, index: int) -> "Inputs":
        if self.tokens.ndim == 0:
            return self
        return Inputs(
            *(
                each[index]
                for each in (self.squares, self.deviations, self.correlations, self.tokens)
            )
        )

    @cached_property
    def damping(self) -> float:
        variances = self.deviations.square()
        return max(float(_DAMPING[0] * variances.median() + _DAMPING[1] * variances.mean()), 1e-20)

    def hessian(self, span: int, device: torch.device) -> Tensor:
        """Shrunk towards its diagonal as far as the tokens are few, and positive definite."""
        deviations = self.deviations[span].to(device)
        variances = deviations.square()
        trust = (1 - _LEAST_SHRINKAGE) / (1 + _TOKENS_FOR_HALF * len(deviations) / self.tokens)
        hessian = self.correlations[span].to(device).float() * float(trust)
        hessian.mul_(deviations).mul_(deviations[:, None])
        hessian.diagonal().copy_(variances + self.damping)
        return hessian

    @cached_property
    def _spans(self) -> dict[torch.device, list[Span]]:
        return {}

    def spans(self, device: torch.device) -> list[Span]:
        """They are kept, since q, k and v share them, and so do a layer's experts."""
        if device not in self._spans:
            hessians = (self.hessian(span, device) for span in range(len(self.deviations)))
            self._spans[device] = [Span.of(each) for each in hessians]
        return self._spans[device]
