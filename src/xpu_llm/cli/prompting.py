"""From a chat's messages to a prompt, through the model's template."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from transformers import ProcessorMixin

from ..prompts import ChatEncoder, Message, PromptTooLongError
from .answer_settings import AnswerSettings
from .model import ModelOptions
from .pictures import processed
from .reasoning import mentions_reasoning

# The variables by which templates turn reasoning on and off.
_SWITCHES = ("enable_thinking", "thinking")


class Prompt(NamedTuple):
    ids: list[int]
    pictures: Any = None
    """Further arguments of `generate`, if the messages have any."""


def question(text: str, pictures: list[str]) -> Message:
    return {"role": "user", "content": text} | ({"images": pictures} if pictures else {})


class Prompter:
    def __init__(self, chosen: ModelOptions, tokenizer: Any) -> None:
        """The `tokenizer` of a vision-language model is its processor."""
        self.processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
        self.tokenizer = tokenizer.tokenizer if self.processor else tokenizer
        self.template = str(tokenizer.chat_template or "")
        self._switches = [each for each in _SWITCHES if re.search(rf"\b{each}\b", self.template)]
        self.may_reason = bool(self._switches) or mentions_reasoning(self.template)
        pulled = chosen.gguf.pulled if chosen.gguf else None
        self.own_system = pulled.system if pulled else None
        self.without_template = f"{chosen.model} has no chat template."
        if pulled and "template" in pulled.unused:
            self.without_template = (
                f"{chosen.model} has a chat template only in Ollama's own language. To get one, "
                "name the original model with --tokenizer."
            )
        self._encoders: dict[int | None, ChatEncoder] = {}

    def _encoded(self, messages: list[Message], think: bool | None, context: int | None) -> Prompt:
        variables = {} if think is None else dict.fromkeys(self._switches, think)
        if self.processor is None:
            if context not in self._encoders:
                self._encoders = {context: ChatEncoder(self.tokenizer, context)}
            return Prompt(self._encoders[context].encode(messages, variables=variables))
        inputs = processed(self.processor, messages, variables)
        ids, _ = inputs.pop("input_ids")[0].tolist(), inputs.pop("attention_mask", None)
        return Prompt(ids, inputs if any("images" in each for each in messages) else None)

    def has_switch(self) -> bool:
        """A template may have the word for something else."""
        with suppress(Exception):
            on, off = (self._encoded([question("?", [])], each, None) for each in (True, False))
            return on.ids != off.ids
        return False

    def rendered(
        self, turns: list[Message], settings: AnswerSettings, context: int | None
    ) -> Prompt:
        system = self.own_system if settings.system is None else settings.system
        first = [] if system is None else [{"role": "system", "content": system}]
        try:
            return self._encoded([*first, *turns], settings.think, context)
        except (PromptTooLongError, MemoryError):
            raise
        except Exception as error:
            # A template is a program, and raises what it likes.
            remedy = " Try it without --system." * (settings.system is not None)
            raise ValueError(f"The messages make no prompt ({error}).{remedy}") from error
