"""Answers prompts on the terminal, for `generate` and `chat`."""

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from threading import Event
from typing import Any

import torch

from ..patches.arguments import cache_argument, cache_of
from ..patches.generation.mtp import has_static_step, head_of
from ..prompts import ChatEncoder, Message, PromptTooLongError, ending_ids
from .model import context_of
from .prefix_cache import PrefixCache
from .streaming import Printer
from .terminal import say
from .text import typed


def system_messages(options: argparse.Namespace) -> list[Message]:
    if options.system is None:
        return []
    return [{"role": "system", "content": typed(options.system, "--system")}]


@contextmanager
def _deferred_interrupt(pressed: Event) -> Iterator[None]:
    """An exception between two layers would leave the cache with half a token."""
    pressed.clear()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _configure(config: Any, endings: list[int], temperature: float | None) -> None:
    """One sequence, with our cache."""
    if (config.num_beams or 1) > 1:
        say(f"The model asks for {config.num_beams} beams, but a streamed answer has one.")
    config.eos_token_id = endings or None
    if config.pad_token_id is None and endings:
        config.pad_token_id = endings[0]
    config.num_beams = config.num_return_sequences = 1
    config.max_length = config.cache_implementation = None
    config.use_cache = True
    if temperature == 0:
        config.do_sample = False
        config.temperature = config.top_k = config.top_p = config.min_p = None
    elif temperature is not None:
        config.do_sample, config.temperature = True, temperature


class Answerer:
    def __init__(self, model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._cache = PrefixCache(model.config, self._prefill)
        self.longest_answer: int = options.max_new_tokens
        self.context = context_of(model.config, options.max_model_len, "--max-model-len")
        self.interrupted = Event()
        """Set if Ctrl-C has stopped the last answer."""
        _configure(model.generation_config, ending_ids(model, tokenizer), options.temperature)
        # The length of a draft follows the clock, and can tip the rounding of a seed's text.
        is_wanted = model.generation_config.use_mtp is not False and options.seed is None
        self._drafts = is_wanted and head_of(model) is not None and has_static_step(model)
        model.generation_config.use_mtp = None
        if options.seed is None:
            torch.seed()
        else:
            torch.manual_seed(options.seed)

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, self.context)

    def rendered(self, messages: list[Message]) -> list[int]:
        try:
            return self._encoder.encode(messages)
        except (PromptTooLongError, MemoryError):
            raise
        except Exception as error:
            # A template is a program, and raises what it likes.
            remedy = " Try it without --system." * (messages[0]["role"] == "system")
            raise ValueError(f"The messages make no prompt ({error}).{remedy}") from error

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

    def answer(self, ids: list[int], continues: bool = False, shared: int = 0) -> str:
        """Print the answer as it comes, and then its speed.

        The next prompt is expected to start with the first `shared` of `ids`.
        """
        self.check_room(ids)
        room, endings = self.room_after(ids), self._model.generation_config.eos_token_id or ()
        cache = self._cache.take(ids)
        cached = 0 if cache is None else cache.get_seq_length()
        printer = Printer(self._tokenizer, endings, continues)

        def is_stopped(ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
            return torch.tensor([self.interrupted.is_set()], device=ids.device)

        with _deferred_interrupt(self.interrupted):
            cache = self._cache.snapshot_at(shared, ids, room, cache)
            options = {"streamer": printer, "stopping_criteria": [is_stopped]}
            output = self._generate(
                ids, cache, max_new_tokens=room, use_mtp=self._drafts, **options
            )
        sequence = output.sequences[0].tolist()
        self._cache.keep(cache_of(output), sequence)
        if len(sequence) - len(ids) == room and sequence[-1] not in endings:
            is_full = room < self.longest_answer
            say(
                f"The answer is cut short: the context of {self.context:,} tokens is full."
                if is_full
                else f"The answer is cut short at --max-new-tokens {room}."
            )
        say(_speeds(printer.times, len(ids) - cached, cached))
        return printer.text


def _speeds(times: list[float], read: int, cached: int) -> str:
    """The first token of an answer comes from reading the prompt, and counts towards that."""
    start, first, *later = times
    rate = f" at {len(later) / (later[-1] - first):,.1f} tokens/s" if later else ""
    return (
        f"[wrote {1 + len(later):,}{rate}, read {read:,} at {read / (first - start):,.0f} tokens/s"
        f"{f', {cached:,} cached' if cached else ''}]"
    )
