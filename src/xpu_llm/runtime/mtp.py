"""Drafts tokens with a multi-token prediction (MTP) head, which is one more layer of the model.

From the model's last hidden state at a token, and the token after it, the head predicts the next.
Its own output then stands in for the model's, for as many drafts as are wanted.
"""

from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import get_backend, ops
from ..backends.split import plan_of
from ..compiler.linears import lower_linears
from ..families.reading import norm_of
from ..families.spec import as_blocks
from ..kv import DynamicNormalCache
from .pacing import MOST_DRAFTS, Pace
from .runner import CHUNK_TOKENS, Inputs, Runner
from .sampler import Sampler, Sampling
from .static_step import StaticStep


class _Decoder(nn.Module):
    """The head, in the shape of its model's decoder."""

    def __init__(self, head: Any, main: Runner, config: Any) -> None:
        super().__init__()
        self.embedding, self.config = main.embedding, config
        self.add_module(main.family.layers, nn.ModuleList([head.layer]))
        self.add_module(main.family.final_norm, head.norm)

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding


class HeadRunner(Runner):
    """Its plan has the model's own embedding and `lm_head`, and reads its `output` buffer first."""

    def __init__(self, head: Any, main: Runner, decoder: Any, owner: nn.Module) -> None:
        family, self._kept = main.family, _Decoder(head, main, decoder.config)
        layer = family.read_layer(head.layer, decoder, head.like_index)
        assert layer is not None
        super().__init__(self._kept, owner, family, [as_blocks(layer)], main.backend)
        program, offset = self.program, family.norm_weight_offset
        hidden, normed = program.hidden, ops.Buffer("normed embedding", program.hidden.width)
        embedding_norm = norm_of(head.embedding_norm, offset)
        assert embedding_norm is not None
        (of_state,) = lower_linears(
            [head.hidden_proj], program.output, hidden, norm_of(head.hidden_norm, offset)
        )
        op_list = [
            *program.op_list[: program.bounds[0]],
            ops.Normalize(embedding_norm, hidden, normed),
            *lower_linears([head.embedding_proj], normed, hidden),
            replace(of_state, combine="add"),
            *program.op_list[program.bounds[0] :],
        ]
        self.plan = plan_of(
            op_list, [get_backend(self.backend, self.like.device)] * len(op_list), ()
        )
        appends = (isinstance(op, ops.RopeAppend | ops.LatentAppend) for op in op_list)
        self._appended = [*appends].index(True) + 1
        self.pace = Pace()
        """It outlasts a call of `generate`, so that short ones do not each pay for a trial."""

    def append(self, states: Tensor, ids: Tensor, cache: DynamicNormalCache) -> None:
        """Only fill the cache, which takes a small part of the plan."""
        for part, tokens in zip(states.split(CHUNK_TOKENS), ids.split(CHUNK_TOKENS), strict=True):
            prepared = self.prepare(Inputs(tokens[None], cache))
            prepared.given[self.program.output] = part[None]
            self.plan.run(self.step(prepared, cache, 0, self._appended), 0, self._appended)
            cache.advance(1, len(tokens))


class HeadDrafter:
    """A `Drafter` for one sequence. It drafts the likeliest tokens, also for sampling."""

    def __init__(
        self, runner: HeadRunner, prompt: Tensor, states: list[Tensor], room: float
    ) -> None:
        """`states` are those of the last tokens of the `prompt`, and `room` tokens may follow."""
        self._runner, self._pace, self.room = runner, runner.pace, room
        self.states = states
        """The model's that the head has not seen. Each step adds those of its tokens."""
        # The token after each of them, counted from the end.
        self._tokens: list[int] = prompt[1:].tolist()
        self._cache = DynamicNormalCache()
        self._cache.fits(runner.layout)
        # Or a window could drop keys that it needs again once the drafts are taken back.
        self._cache.layers[0].record_past = True
        program, device = runner.program, runner.like.device
        assert program.logits is not None
        self._state, like = (
            torch.empty(1, each.width, dtype=torch.float32, device=device)
            for each in (program.output, program.logits)
        )
        self._sampler = Sampler(runner.backend, like, [Sampling()], [((), 0)])
        self._step = StaticStep(runner, self._cache, self._sampler.ids, None, None, self._state)
        self._drafts: list[int] = []
        self._right = 0
        self._since: float | None = None

    @property
    def rests(self) -> bool:
        """Whether the last step had no drafts, and the next will have none."""
        return not self._drafts and self._pace.rests

    def saw(self, token: int) -> None:
        """Each token that the model has drawn, as soon as the host knows it."""
        self._tokens.append(token)
        self.room -= 1
        if self._drafts[self._right : self._right + 1] == [token]:
            self._right += 1
            return
        now = perf_counter()
        if self._since is not None:
            self._pace.record(len(self._drafts), self._right, now - self._since)
        self._drafts, self._right, self._since = [], 0, now

    def _catch_up(self) -> None:
        """Leave the step with the last state and token, and the cache with all before them."""
        # A cache that was reused gives fewer states, and a prompt of embeddings fewer tokens.
        states = torch.cat([each.to(self._runner.like) for each in self.states])[
            -len(self._tokens) :
        ]
        ids = torch.tensor(self._tokens[-len(states) :], device=states.device)
        if len(ids) > 1:
            self._runner.append(states[:-1], ids[:-1], self._cache)
            self._step.follow()
        self._state.copy_(states[-1:])
        self._sampler.ids.copy_(ids[-1:])
        self.states.clear()
        self._tokens.clear()

    def __call__(self, ids: Tensor, right: int, made: int) -> tuple[Tensor | None, None]:
        self._drafts, self._right = [], 0
        if self._pace.rests or self.room < 2 or not self.states:
            return None, None
        count = int(min(self._pace.drafts(), self.room - 1))
        is_behind = sum(map(len, self.states)) > MOST_DRAFTS + 1
        self._catch_up()
        if is_behind:
            # That was the cost of the prompt or of a rest, and says nothing about this round.
            self._since = perf_counter()
        drafts = self._sampler.ids.new_empty(1, count)
        for place in drafts.unbind(1):
            self._sampler.draw(self._step())
            place.copy_(self._sampler.ids)
        # All but the first came from the head's own states.
        self._step.take_back(count - 1)
        self._drafts = drafts[0].tolist()
        return drafts, None
