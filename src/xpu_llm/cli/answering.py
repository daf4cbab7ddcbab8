"""Answers prompts on the terminal, for `generate` and `chat`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any

import torch

from xpu_llm_cli.commands import ANSWER_TOKENS, REASONING_TOKENS

from ..patches.arguments import cache_argument, cache_of
from ..patches.generation.mtp import has_static_step, head_of
from ..prompts import Message, PromptTooLongError, ending_ids
from .answer_settings import SAMPLING, AnswerSettings
from .model import ModelOptions, context_of
from .prefix_cache import PrefixCache
from .prompting import Prompt, Prompter
from .sources import check_answers
from .streaming import Printer
from .terminal import say


@contextmanager
def _deferred_interrupt(pressed: Event) -> Iterator[None]:
    """An exception between two layers would leave the cache with half a token."""
    pressed.clear()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _configure(config: Any, endings: list[int]) -> None:
    """One sequence, with our cache."""
    if (config.num_beams or 1) > 1:
        say(f"The model asks for {config.num_beams} beams, but a streamed answer has one.")
    config.eos_token_id = endings or None
    if config.pad_token_id is None and endings:
        config.pad_token_id = endings[0]
    config.num_beams = config.num_return_sequences = 1
    config.max_length = config.cache_implementation = None
    config.use_cache = True


class Answerer:
    def __init__(self, chosen: ModelOptions, settings: AnswerSettings) -> None:
        check_answers(chosen.gguf or chosen.repository(), chosen.model)
        model, tokenizer = chosen.load_and_report()
        self.prompter = Prompter(chosen, tokenizer)
        self._model, self._tokenizer = model, self.prompter.tokenizer
        self._cache = PrefixCache(model.config, self._prefill)
        self.interrupted = Event()
        """Set if Ctrl-C has stopped the last answer."""
        config = model.generation_config
        _configure(config, ending_ids(model, self._tokenizer))
        self._own = {name: getattr(config, name) for name in SAMPLING}
        has_head = head_of(model) is not None and has_static_step(model)
        self._may_draft, config.use_mtp = has_head and config.use_mtp is not False, None
        self.settings = AnswerSettings()
        torch.seed()
        self.configure(settings)

    def configure(self, settings: AnswerSettings) -> None:
        """Nothing changes if this raises."""
        self.context = context_of(self._model.config, settings.max_model_len, "--max-model-len")
        usual = REASONING_TOKENS if self.prompter.may_reason else ANSWER_TOKENS
        self.longest_answer = settings.max_new_tokens or usual
        for name, value in settings.sampling(self._own).items():
            setattr(self._model.generation_config, name, value)
        if settings.think not in (None, self.settings.think) and not self.prompter.has_switch():
            say("The model's chat template has no switch for thinking, so that stays as it is.")
        if settings.seed is not None and settings.seed != self.settings.seed:
            torch.manual_seed(settings.seed)
        self.settings = settings

    def in_effect(self) -> dict[str, Any]:
        """The settings, with the model's own where there are none."""
        config = self._model.generation_config
        own = {name: getattr(config, name) for name in ("top_p", "top_k", "min_p")}
        own |= {"temperature": config.temperature if config.do_sample else 0}
        own |= {"repeat_penalty": config.repetition_penalty, "system": self.prompter.own_system}
        own |= {"max_new_tokens": self.longest_answer, "max_model_len": self.context}
        return {k: own.get(k) if v is None else v for k, v in vars(self.settings).items()}

    def rendered(self, turns: list[Message]) -> Prompt:
        return self.prompter.rendered(turns, self.settings, self.context)

    def room_after(self, ids: list[int]) -> int:
        """The most tokens that an answer to `ids` can have."""
        if self.context is None:
            return self.longest_answer
        return min(self.longest_answer, self.context - len(ids))

    def check_room(self, ids: list[int]) -> None:
        if self.room_after(ids) < 1:
            raise PromptTooLongError(
                f"The prompt has {len(ids):,} tokens, and the context holds {self.context:,} with "
                "the answer. Shorten the prompt."
            )

    def _generate(self, ids: list[int], cache: Any, **options: Any) -> Any:
        model = self._model
        prompt = torch.tensor([ids], device=model.device)
        if model.generation_config.stop_strings:
            options["tokenizer"] = self._tokenizer
        if cache is not None:
            options[cache_argument(type(model))] = cache
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, return_dict_in_generate=True, **options)

    def _prefill(self, ids: list[int], cache: Any) -> Any:
        return cache_of(self._generate(ids, cache, max_new_tokens=1))

    def answer(self, prompt: Prompt, continues: bool = False, shared: int = 0) -> Message:
        """Print the answer as it comes, and then its speed.

        The next prompt is expected to start with the first `shared` tokens of this one.
        """
        self.check_room(ids := prompt.ids)
        model = self._model
        room, endings = self.room_after(ids), model.generation_config.eos_token_id or ()
        # Different pictures have the same tokens, so a prompt with any shares nothing.
        cache = self._cache.take([] if prompt.pictures else ids)
        cached = 0 if cache is None else cache.get_seq_length()
        printer = Printer(self._tokenizer, endings, continues)

        def is_stopped(ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
            return torch.tensor([self.interrupted.is_set()], device=ids.device)

        options = {"streamer": printer, "stopping_criteria": [is_stopped], "max_new_tokens": room}
        # The length of a draft follows the clock, and can tip the rounding of a seed's text.
        options["use_mtp"] = self._may_draft and self.settings.seed is None and not prompt.pictures
        with _deferred_interrupt(self.interrupted):
            if prompt.pictures:
                options |= prompt.pictures.to(model.device, dtype=model.dtype)
            else:
                cache = self._cache.snapshot_at(shared, ids, room, cache)
            output = self._generate(ids, cache, **options)
        sequence = output.sequences[0].tolist()
        if not prompt.pictures:
            self._cache.keep(cache_of(output), sequence)
        if len(sequence) - len(ids) == room and sequence[-1] not in endings:
            is_full = room < self.longest_answer
            say(
                f"The answer is cut short: the context of {self.context:,} tokens is full."
                if is_full
                else f"The answer is cut short at --max-new-tokens {room}."
            )
        say(_speeds(printer.times, len(ids) - cached, cached))
        reasoning = {"reasoning_content": printer.reasoning} if printer.reasoning else {}
        return {"role": "assistant", "content": printer.text} | reasoning


def _speeds(times: list[float], read: int, cached: int) -> str:
    """The first token of an answer comes from reading the prompt, and counts towards that."""
    start, first, *later = times
    rate = f" at {len(later) / (later[-1] - first):,.1f} tokens/s" if later else ""
    prompt = f"prompt {read:,} at {read / (first - start):,.0f} tokens/s"
    return f"[answer {1 + len(later):,}{rate}, {prompt}{f', {cached:,} cached' if cached else ''}]"
