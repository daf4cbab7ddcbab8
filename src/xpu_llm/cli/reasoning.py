"""Tells a model's reasoning from its answer, while the text streams."""

from collections.abc import Iterator

# What opens the reasoning, and what closes it. The last is gpt-oss's answer without any.
_MARKERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel|>final<|message|>": "",
}
Part = tuple[bool, str]
"""Whether it is reasoning, and its text."""


def mentions_reasoning(template: str) -> bool:
    return any(marker in template for pair in _MARKERS.items() for marker in pair if marker)


class Splitter:
    """Only the start of an answer can open the reasoning, so an answer may quote a marker."""

    def __init__(self, prompt: str) -> None:
        """Some templates end the `prompt` with the opening marker."""
        opened = (end for start, end in _MARKERS.items() if prompt.rstrip().endswith(start))
        self._closer = next(opened, None)
        self._held, self._is_answer, self._strips = "", False, self._closer is not None

    def looks_for(self, special_token: str) -> bool:
        markers = _MARKERS if self._closer is None else [self._closer]
        return not self._is_answer and any(special_token in each for each in markers)

    def _part(self, text: str) -> Iterator[Part]:
        """The space after a marker is no part of the text."""
        if text := text.lstrip() if self._strips else text:
            self._strips = False
            yield not self._is_answer, text

    def feed(self, piece: str) -> Iterator[Part]:
        text, self._held = self._held + piece, ""
        if self._closer is None and not self._is_answer:
            start = text.lstrip()
            if opener := next(filter(start.startswith, _MARKERS), None):
                text, self._closer, self._strips = (
                    start.removeprefix(opener),
                    _MARKERS[opener],
                    True,
                )
            elif any(each.startswith(start) for each in _MARKERS):
                self._held = text
                return
            else:
                self._is_answer = True
        if self._closer is not None and not self._is_answer:
            if (end := text.find(self._closer)) < 0:
                end = next(i for i in range(len(text) + 1) if self._closer.startswith(text[i:]))
                reasoning = text[:end].rstrip()
                self._held = text[len(reasoning) :]
                yield from self._part(reasoning)
                return
            yield from self._part(text[:end].rstrip())
            text, self._is_answer, self._strips = text[end + len(self._closer) :], True, True
        yield from self._part(text)

    def finish(self) -> Iterator[Part]:
        self._is_answer |= self._closer is None
        yield from self._part(self._held if self._is_answer else self._held.rstrip())
