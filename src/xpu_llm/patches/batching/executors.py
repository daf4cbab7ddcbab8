"""What runs a scheduler's steps: one packed plan, or else the model's own forward."""

import sys
from typing import Any

from ...errors import warn_slow_path
from ...families.spec import NotFusable
from ...kv import cache_name
from ...kv.memory import layer_width
from ...kv.paged import PagePool
from ...runtime.drafts import Drafts, HeadDrafts, LookupDrafts
from ...runtime.mtp import HeadRunner
from ...runtime.pacing import Pace
from ...runtime.packed import Output, PackedRunner, Piece, runner_of, sample_pages
from ...runtime.ropes import RopeByRequest, context_length, restart_length
from ...runtime.runner import Runner
from ...runtime.sizing import affordable_pages, page_count, slot_counts
from ...settings import settings_of
from ..decoder import FusedDecoder, stepped_decoder
from ..generation.mtp import head_of
from ..self_check import check_large_logits
from .adapters import runners_of
from .forwards import Forwards
from .options import Serving


def _served_runner(model: Any) -> Runner | None:
    """Also of a vision-language model, if the self-check finds that it adds nothing to text."""
    decoder = None if model.config.is_encoder_decoder else model.get_decoder()
    if stepped_decoder(model) or hasattr(model, "ranks") or not isinstance(decoder, FusedDecoder):
        return runner_of(model)
    built = decoder.ready(model)
    is_whole = not isinstance(built, str) and built.serves_head()
    return built.whole.runner if is_whole else None  # type: ignore[union-attr]


def layout_of(runner: Runner | None) -> Any:
    """What pages have to be made again for."""
    return runner and (runner.states, [(like.dtype, like.device) for like in runner.likes])


def _agreed(model: Any, pages: int) -> int:
    """Every rank schedules for itself, and must come to the same batches."""
    ranks = getattr(model, "ranks", None)
    return pages if ranks is None else min(ranks.everyones(pages, in_background=True))


class _Executor:
    layout: Any = None
    shareable_length, has_long_rope = 0, False
    drafter = "none"

    def __init__(self, model: Any) -> None:
        self._model, self.backend = model, settings_of(model).backend
        self.vocabulary = model.config.get_text_config().vocab_size
        self.positions, self.restart_length = context_length(model), restart_length(model)
        self._forwards = Forwards(model)
        self.release = self._forwards.release


class PackedExecutor(_Executor):
    packs = True

    def __init__(self, model: Any, runner: Runner, config: Any, serving: Serving | None) -> None:
        super().__init__(model)
        self._find, self._serving = _served_runner if serving else runner_of, serving or Serving()
        self._pace = Pace()
        self._head: HeadRunner | None = None
        # First, since an MTP head takes memory.
        runners = self._adopt(runner)
        name = cache_name(settings_of(model).kv_cache, runner.like.device, 1)
        samples = sample_pages(runner, name, self.vocabulary, self.positions)
        count = _agreed(model, page_count(samples, config, self._serving.wanted_tokens))
        slots, snapshots = (_agreed(model, each) for each in slot_counts(samples, config))
        self.pool = PagePool(samples, count, config.page_size, slots, snapshots)
        self.pool.has_recurrent_state = not _agreed(model, not self.pool.has_recurrent_state)
        self.layout = layout_of(runner)
        self._packed = {name: PackedRunner(each, self.pool) for name, each in runners.items()}
        self._last = self._packed[None]
        self.shareable_length = _agreed(model, self.shareable_length)

    def _adopt(self, runner: Runner) -> dict[str | None, Runner]:
        """One for each adapter."""
        runners: dict[str | None, Runner] = {None: runner}
        if self._serving.adapters:
            runners = runners_of(self._model, self._serving.adapters, self._find)
        self._runner = runner = runners[None]
        ropes = list(map(RopeByRequest, runner.program.called_ropes))
        self.shareable_length = steady = min((rope.steady for rope in ropes), default=sys.maxsize)
        # A stage need not have all of the model's ropes.
        self.has_long_rope = (
            not runner.is_split
            and self.restart_length in (None, steady)
            and all(rope.has_two_states and rope.steady == steady for rope in ropes)
        )
        if self._serving.drafts and not runner.is_split:
            head, is_wanted = (
                head_of(self._model),
                self._model.generation_config.use_mtp is not False,
            )
            if head and is_wanted and runner.has_static_step and stepped_decoder(self._model):
                self._head = head.runner(self._model, runner)
            self.drafter = "the MTP head" if self._head else "prompt lookup"
        return runners

    def refresh(self) -> bool:
        runner = self._find(self._model)
        if runner is self._runner:
            return False
        if runner is None or layout_of(runner) != self.layout:
            raise RuntimeError(
                "Since this manager was made, the model has changed its dtype or device, or left "
                "the fused tier, as explain(model) shows. Undo that, or make a new manager."
            )
        runners = self._adopt(runner)
        self._packed = {name: PackedRunner(each, self.pool) for name, each in runners.items()}
        self._last = self._packed[None]
        return True

    def move_to_host(self) -> int:
        for each in self._packed.values():
            each.forget()
        return self.pool.move_to_host()

    def drafts(self, tokens: list[int]) -> Drafts | None:
        return HeadDrafts(self._head, tokens) if self._head else LookupDrafts(self._pace, tokens)

    def take_back(self, count: int) -> None:
        self._last.take_back(count)

    def __call__(self, pieces: list[Piece]) -> Output:
        request = pieces[0].request
        if request.media and request.media.arguments:
            return self._forwards(pieces[0])
        self._last = self._packed[request.adapter]
        return self._last(pieces)


class _Bounds:
    """Stands in for a `PagePool`. Its pages hold nothing, and only bound the tokens in all."""

    has_recurrent_state, snapshots = True, 0

    def __init__(self, count: int, page_size: int, slots: int) -> None:
        self.count, self.page_size, self.slots = count, page_size, slots

    def _nothing(self, *_: Any) -> None:
        """Each slot has a cache of its own, which a fork computes again."""

    clear_slot = copy_slot = copy = move_back = _nothing


class ForwardExecutor(_Executor):
    packs = False

    def __init__(self, model: Any, config: Any, serving: Serving | None) -> None:
        if model.config.is_encoder_decoder:
            raise ValueError(
                "Continuous batching is for decoders. Use generate() on a padded batch."
            )
        if serving and serving.adapters:
            raise ValueError(
                "Adapters by name need a wholly fused model, and explain(model) says why this one "
                "is not. Merge the adapter into it, and serve that."
            )
        warn_slow_path(
            "batching with a forward for each request, and no shared prefixes, because the model "
            "is not wholly fused. explain(model) says why."
        )
        super().__init__(model)
        text = model.config.get_text_config()
        width = (
            text.num_hidden_layers * layer_width(text)
            if hasattr(text, "num_attention_heads")
            else 1
        )
        sizes, wanted = (
            {model.device: width * model.dtype.itemsize},
            serving.wanted_tokens if serving else 0,
        )
        count = config.num_sectors or config.num_blocks or affordable_pages(sizes, config, wanted)
        self.pool = _Bounds(_agreed(model, count), config.page_size, slot_counts([], config)[0])

    def refresh(self) -> bool:
        return False

    def move_to_host(self) -> int:
        """The caches never leave their device."""
        return 0

    def drafts(self, tokens: list[int]) -> Drafts | None:
        return None

    def take_back(self, count: int) -> None:
        """It has no drafts."""

    def __call__(self, pieces: list[Piece]) -> Output:
        return self._forwards(*pieces)


def executor_for(
    model: Any, config: Any, serving: Serving | None
) -> PackedExecutor | ForwardExecutor:
    runner = _served_runner(model) if serving else runner_of(model)
    if runner is not None and stepped_decoder(model) is None:
        try:
            check_large_logits(runner, model)
        except NotFusable:
            runner = None
    if runner is None:
        return ForwardExecutor(model, config, serving)
    return PackedExecutor(model, runner, config, serving)
