"""Draws the next token of some requests, each by its own settings and grammar."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .request import Request
from .sampler import Sampler


class Drawing:
    """Keep it while the same requests draw, since counting their tokens again takes long."""

    def __init__(self, backend: str, requests: Sequence[Request], like: Tensor) -> None:
        self._requests, self._tokens = requests, sum(len(each.tokens) for each in requests)
        # Its own, so that the sampler stays bound, and the model's logits stay as they are.
        self._scores = torch.empty_like(like, memory_format=torch.contiguous_format)
        is_masked = any(each.matcher for each in requests)
        mask = torch.zeros_like(self._scores) if is_masked else None
        self._rows = self._scores.unbind()
        self._masks = () if mask is None else mask.unbind()
        self._allowed, self._banned = like.new_tensor([0, -torch.inf])
        settings = [each.sampling for each in requests]
        histories = [(each.tokens, each.prompt_length) for each in requests]
        self._sampler = Sampler(backend, like, settings, histories, mask=mask)

    def is_for(self, requests: Sequence[Request]) -> bool:
        tokens = sum(len(each.tokens) for each in requests)
        return requests == self._requests and tokens == self._tokens

    def __call__(self, logits: Tensor) -> None:
        """Each request gets a token, or an `error`."""
        self._scores.copy_(logits)
        prepared = {}
        for index, (request, row) in enumerate(zip(self._requests, self._rows, strict=True)):
            try:
                if request.matcher is not None:
                    allowed = request.matcher.allowed()[: len(row)].to(row.device)
                    torch.where(allowed, self._allowed, self._banned, out=self._masks[index])
                prepared[index] = request.prepare(row)
            except Exception as error:
                request.error = str(error) or repr(error)
        self._sampler.draw(self._scores)
        tokens = self._sampler.read()
        self._tokens += len(tokens)
        for index, scores in prepared.items():
            request = self._requests[index]
            try:
                if tokens[index] < 0:
                    raise ValueError("The logits have NaN, or the options allow no token.")
                own = logits if request.top_scores is None else logits[index : index + 1]
                request.append(tokens[index], own, scores)
            except ValueError as error:
                request.error = str(error)
