"""The model as the handlers see it: checks that a request fits, and ends it at a stop string."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from queue import Empty
from types import SimpleNamespace
from typing import Any

from ..internals import serving as stock
from ..prompts import ChatEncoder
from . import answers
from .sampling import Sampling
from .stops import StopFilter
from .worker import Facts

# For a model that has no limit, and a request that sets none.
_DEFAULT_ANSWER_TOKENS = 4096


@dataclass(frozen=True)
class Request:
    sampling: Sampling
    stops: list[str]
    is_chat: bool


@dataclass(frozen=True)
class _ResultsWhileRunning:
    """Transformers reads on after a shutdown, when the event loop or the pipe may be closed."""

    queue: Any
    is_running: Callable[[], bool]

    def get(self, timeout: float) -> Any:
        try:
            results = self.queue.get(timeout=timeout)
            if self.is_running():
                return results
        except (EOFError, OSError):
            if self.is_running():
                raise
        raise Empty


class Engine(stock.EngineClient):
    """A request's `settings` are its `request` and `max_new_tokens`.

    Its handler compares the second with the length of the answer to say why that ended.
    """

    facts: Facts

    def start(self, on_progress: Any = None) -> None:
        super().start(self._learn)

    def _start_reading_results(self) -> None:
        self.results_queue: Any = _ResultsWhileRunning(
            self.results_queue, lambda: self.process_running
        )
        super()._start_reading_results()

    def _learn(self, message: dict[str, Facts]) -> None:
        self.facts = facts = message["facts"]
        self.processor, self.generation_config = facts.tokenizer, facts.generation_config
        self.model_config = SimpleNamespace(model_type=facts.model_type)
        tokenizer = facts.tokenizer
        if getattr(tokenizer, "response_template", None) is None:
            usual = stock.usual_response_template(facts.model_type)
            if usual is None and answers.starts_reasoning(tokenizer):
                usual = stock.usual_response_template("qwen3")
            endings = list(filter(None, tokenizer.convert_ids_to_tokens(facts.endings)))
            tokenizer.response_template = usual and answers.fitted(usual, endings)

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        if not self.processor.chat_template:
            raise ValueError("This model has no chat template. Use /v1/completions.")
        return ChatEncoder(self.processor, self.facts.longest)

    def _lead_in(self, ids: list[int], request: Request) -> list[int]:
        return [] if request.is_chat else answers.stand_in_for(self.processor, ids)

    def _admit(self, ids: list[int], settings: dict[str, Any]) -> dict[str, Any]:
        """What the model's process needs. This raises before a stream has sent its status."""
        facts, asked, sampling = (
            self.facts,
            settings["max_new_tokens"],
            settings["request"].sampling,
        )
        if not ids:
            raise ValueError("The prompt has no tokens.")
        if (largest := max(*ids, 0, *sampling.logit_bias)) >= facts.vocabulary:
            raise ValueError(
                f"The prompt or `logit_bias` has token {largest}, and the model has only "
                f"{facts.vocabulary} tokens."
            )
        if facts.longest is not None and len(ids) + (asked or 1) > facts.longest:
            raise ValueError(
                f"This request is too long: {len(ids)} tokens of prompt and {asked or 1} of "
                f"answer, where {facts.limited_by} allows {facts.longest} in all. Shorten the "
                "prompt, or ask for fewer tokens."
            )
        room = _DEFAULT_ANSWER_TOKENS if facts.longest is None else facts.longest - len(ids)
        settings["max_new_tokens"] = asked or room
        return {"max_new_tokens": asked or room, "sampling": sampling}

    def generate_streaming(
        self, inputs: Any, settings: dict[str, Any], response_parser: Any = None
    ) -> tuple[Any, Any]:
        ids = inputs["input_ids"]
        queue, streamer = super().generate_streaming(
            inputs, self._admit(ids, settings), response_parser
        )
        stock.decode_stream_after(streamer, self._lead_in(ids, settings["request"]))
        put_token, endings = streamer.put_token, self.facts.endings

        def put_unless_ending(token: int) -> None:
            if token not in endings:
                return put_token(token)
            streamer.total_tokens += 1
            settings["max_new_tokens"] = None

        streamer.put_token = put_unless_ending

        def stop() -> None:
            settings["max_new_tokens"] = None
            # Tokens that are on their way must not count.
            streamer.put_token = lambda token: None
            streamer.cancel()

        if stops := settings["request"].stops:
            stock.filter_stream(streamer, partial(StopFilter, stops=stops, on_stop=stop))
        return queue, streamer

    async def generate_non_streaming(
        self, inputs: Any, settings: dict[str, Any]
    ) -> tuple[str, int, list[int]]:
        """The text may still end in a stop string."""
        ids, request = inputs["input_ids"], settings["request"]
        if request.stops:
            tokens = await self._generate_until_stop(inputs, settings)
        else:
            *_, tokens = await super().generate_non_streaming(inputs, self._admit(ids, settings))
        shown = [each for each in tokens if each not in self.facts.endings]
        if shown != tokens:
            settings["max_new_tokens"] = None
        return answers.decoded(self.processor, shown, self._lead_in(ids, request)), len(ids), tokens

    async def _generate_until_stop(self, inputs: Any, settings: dict[str, Any]) -> list[int]:
        ids, request = inputs["input_ids"], settings["request"]
        parser = None
        if request.is_chat:
            parser = stock.build_response_parser(self.processor, self.model_config, ids)
        queue, streamer = self.generate_streaming(inputs, settings, parser)
        tokens, put_token = [], streamer.put_token

        def keep(token: int) -> None:
            tokens.append(token)
            put_token(token)

        streamer.put_token = keep
        try:
            while (item := await queue.get()) is not None:
                if isinstance(item, stock.StreamError):
                    raise RuntimeError(item.msg)
        finally:
            streamer.cancel()
        return tokens


class OneModel(stock.ModelManager):
    """Transformers refuses a request for any model but the `force_model`."""

    def preload_engine(self, name: str, connection: Any) -> None:
        self.engine = Engine(name, self.loader, self.generation_state)
        self.engines[stock.canonical_model_id(name)] = self.engine
        self.engine.start()
