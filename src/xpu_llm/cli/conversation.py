"""The turns of a chat, kept within the context."""

from contextlib import suppress

from ..prompts import Message, PromptTooLongError
from .answering import Answerer
from .prefix_cache import shared_length
from .prompting import Prompt, question
from .terminal import say


class Conversation:
    def __init__(self, answerer: Answerer, pictures: list[str]) -> None:
        self.answerer = answerer
        self.turns: list[Message] = []
        self.pictures = pictures
        """For the next message."""

    def _fitting(self, asked: Message) -> tuple[int, Prompt]:
        """How many old messages must go to leave room for an answer, and the prompt after that."""
        answerer = self.answerer
        wanted = min(answerer.longest_answer, max(1, (answerer.context or 0) // 4))
        for dropped in range(0, len(self.turns), 2):
            with suppress(PromptTooLongError):
                prompt = answerer.rendered([*self.turns[dropped:], asked])
                if answerer.room_after(prompt.ids) >= wanted:
                    return dropped, prompt
        prompt = answerer.rendered([asked])
        answerer.check_room(prompt.ids)
        return len(self.turns), prompt

    def _shared_with_next(self, messages: list[Message], prompt: Prompt) -> int:
        """Templates rewrite the end of a prompt once it is answered, which a trial turn shows."""
        if prompt.pictures:
            return 0
        trial = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
        try:
            later = self.answerer.rendered([*messages, *trial])
        except ValueError:
            return 0
        # The last of them may merge with the start of the real answer.
        return shared_length(prompt.ids, later.ids) - 1

    def ask(self, text: str) -> None:
        answerer, asked, self.pictures = self.answerer, question(text, self.pictures), []
        try:
            dropped, prompt = self._fitting(asked)
        except PromptTooLongError as error:
            return say(f"{error} The chat goes on without it.")
        if dropped:
            oldest = "exchange" if dropped == 2 else f"{dropped // 2} exchanges"
            say(f"The context of {answerer.context:,} tokens is full: forgot the oldest {oldest}.")
        turns = [*self.turns[dropped:], asked]
        self.turns = [*turns, answerer.answer(prompt, shared=self._shared_with_next(turns, prompt))]
