"""Answers prompts on the terminal, for `generate` and `chat`."""

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any

import torch

from ..patches.arguments import cache_argument, cache_of
from .model import context_of
from .prefix_cache import PrefixCache
from .streaming import Printer
from .terminal import say
from .text import typed

Message = dict[str, str]


def opening(options: argparse.Namespace) -> list[Message]:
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


def _configure(config: Any, tokenizer: Any, temperature: float | None) -> None:
    """One sequence, with our cache, that also ends where the tokenizer says a turn does."""
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    endings = [each for each in dict.fromkeys([*own, tokenizer.eos_token_id]) if each is not None]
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
        self._cache = PrefixCache(model.config)
        self.longest_answer: int = options.max_new_tokens
        self.context = context_of(model.config, options.max_model_len, "--max-model-len")
        self.interrupted = Event()
        """Set if Ctrl-C has stopped the last answer."""
        _configure(model.generation_config, tokenizer, options.temperature)
        if options.seed is None:
            torch.seed()
        else:
            torch.manual_seed(options.seed)

    def rendered(self, messages: list[Message]) -> list[int]:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            # A template is a program, and raises what it likes.
            remedy = " Try it without --system." * (messages[0]["role"] == "system")
            raise ValueError(f"The model's chat template fails ({error}).{remedy}") from error
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def room_after(self, ids: list[int]) -> int:
        """The most tokens that an answer to `ids` can have."""
        if self.context is None:
            return self.longest_answer
        return min(self.longest_answer, self.context - len(ids))

    def too_long(self, ids: list[int]) -> str:
        return (
            f"The prompt has {len(ids):,} tokens, and the context holds {self.context:,} with the "
            "answer. Shorten the prompt."
        )

    def answer(self, ids: list[int], continues: bool = False) -> str:
        """Print the answer as it comes, and then its speed."""
        model, room = self._model, self.room_after(ids)
        if room < 1:
            raise ValueError(self.too_long(ids))
        cache, endings = self._cache.take(ids), model.generation_config.eos_token_id or ()
        cached = 0 if cache is None else cache.get_seq_length()
        printer = Printer(self._tokenizer, endings, continues)
        prompt = torch.tensor([ids], device=model.device)

        def is_stopped(ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
            return torch.tensor([self.interrupted.is_set()], device=ids.device)

        with _deferred_interrupt(self.interrupted):
            output = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=room,
                streamer=printer,
                stopping_criteria=[is_stopped],
                return_dict_in_generate=True,
                **{} if cache is None else {cache_argument(type(model)): cache},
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
