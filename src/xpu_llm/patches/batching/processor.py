"""Transformers' batch processor, whose steps run on the fused tier."""

from typing import Any

import torch
from torch import Tensor

from ...internals import batching as stock
from ...runtime.packed import PackedRunner, Piece, runner_of
from ...runtime.ropes import restart_length
from ...runtime.runner import Runner
from ..generation.choice import Chooser
from .blocks import PagedCache


def layout_of(runner: Runner | None) -> Any:
    """What pages have to be made again for."""
    return runner and (runner.heads, [(like.dtype, like.device) for like in runner.likes])


class FusedProcessor(stock.Processor):
    cache: PagedCache

    def __init__(self, model: Any, runner: Runner, **options: Any) -> None:
        super().__init__(config=stock.ONE_FULL_LAYER, **options)
        # One in-order queue serves the inputs, the kernels and the results.
        self.inputs_and_outputs.compute_stream = None
        self._model = model
        self._adopt(runner)

    def _adopt(self, runner: Runner) -> None:
        self._packed = PackedRunner(runner)
        self._restart_length = restart_length(self._model, runner.program.called_ropes)
        lengths = [rope.steady for rope in self._packed.ropes.values()]
        self.cache.shareable_length = min([self.cache.max_single_request_tokens, *lengths])
        self.cache.forget_prefixes()

    def reset(self) -> None:
        super().reset()
        self.cache.forget_prefixes()

    @torch.no_grad()
    def _update_tp_group_state(self) -> bool:
        """This comes after new requests and pauses, and before the scheduler looks for prefixes."""
        is_stopping = super()._update_tp_group_state()
        if not self.scheduler.active_requests:
            # Only a finished request lifts this, so a cancelled one would leave the rest waiting.
            self.scheduler.block_new_requests = False
        if not is_stopping and self.has_pending_requests():
            self._follow_model()
        return is_stopping

    def _follow_model(self) -> None:
        runner = runner_of(self._model)
        if runner is self._packed.runner:
            return
        if runner is not None and layout_of(runner) == layout_of(self._packed.runner):
            return self._adopt(runner)
        message = (
            "Since this manager was made, the model has changed its dtype or device, or left the "
            "fused tier, as explain(model) shows. Undo that, or make a new manager."
        )
        self.fail_all_requests(RuntimeError(message))

    def _piece(self, scheduled: Any) -> Piece:
        state = scheduled.state
        prompt = len(state.initial_tokens) if self._restart_length else stock.prompt_length(state)
        positions = range(state.current_len() - scheduled.query_length, state.current_len())
        pages = self.cache.pages_of(state.request_id)
        return Piece(positions, pages, prompt, scheduled.has_new_token)

    @torch.no_grad()
    def _generation_step(self, model: Any) -> None:
        io = self.inputs_and_outputs
        # A request that waits to be forked has no tokens.
        pieces = [self._piece(each) for each in io.requests_in_batch if each.query_length]
        if not pieces:
            return
        inputs = io.get_model_kwargs()
        ids = inputs["input_ids"][0]
        logits = self._packed(ids, pieces, self.cache.pages.table).to(ids.device)
        if len(logits):
            last = ids[inputs["logits_indices"][: len(logits)]]
            self._choose(last, logits, inputs["logits_processor_args"])

    def _choose(self, ids: Tensor, logits: Tensor, arguments: Tensor) -> None:
        processors, outputs = self.logit_processor, self.inputs_and_outputs.output_ids
        if processors.tensors_required:
            logits = processors(ids, logits, arguments)
        remaining = [] if processors.tensors_required else processors.logits_processor
        tokens, scores = Chooser(remaining, bool(self.do_sample), self.return_logprobs)(ids, logits)
        outputs[0, : len(ids)] = tokens
        if self.return_logprobs:
            logprobs = scores.log_softmax(1).gather(1, tokens[:, None])[:, 0]
            outputs[1, : len(ids)] = logprobs.view(torch.int32)

    def update_batch(self) -> None:
        super().update_batch()
        if self._restart_length is not None:
            for state in list(self.scheduler.active_requests.values()):
                if state.generated_tokens and state.current_len() == self._restart_length:
                    stock.start_again(self.scheduler, state)

    def _handle_request_error(self, error: Exception, state: Any) -> None:
        if not self.cache.can_hold_request(max(len(state.initial_tokens), state.current_len()) + 1):
            error = ValueError(f"{error} {self.cache.remedy_for_length}")
        super()._handle_request_error(error, state)
