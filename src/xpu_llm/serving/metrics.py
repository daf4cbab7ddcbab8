"""Prometheus metrics, and a line in the log for each request."""

import logging
from collections.abc import Callable, Collection, Iterator
from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from .engine_types import Stats, Usage

NOTE = "xpu_llm.note"
"""The key of a request's scope that holds the rest of its line in the log."""
# It has uvicorn's handler and level.
_LOG = logging.getLogger("uvicorn.requests")
_POLLED = ("/health", "/metrics")
_GAUGES = {
    "running": "Answers in the batch.",
    "waiting": "Answers that wait for their turn.",
    "pages": "Pages of the cache.",
    "pages_used": "Pages that answers under way hold.",
    "pages_cached": "Pages of prefixes that no answer holds.",
    "page_tokens": "Tokens in a page.",
}
_TOTALS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that came from the cache.",
    "answer_tokens": "Tokens of answers.",
    "drafted_tokens": "Tokens that speculation has drafted.",
    "accepted_tokens": "Drafted tokens that were right.",
    "preemptions": "Times that an answer gave up its pages for a while.",
}
_TIMES = {
    "queued_seconds": "Until a request's turn.",
    "first_token_seconds": "Until an answer's first token.",
    "token_seconds": "For each further token, as an answer's mean.",
}
_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self, stats: Callable[[], Stats], paths: Collection[str]) -> None:
        self._stats, self._paths = stats, paths
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "xpu_llm_requests", "Requests.", ["path", "status"], registry=registry
        )
        self._times = {
            name: Histogram(f"xpu_llm_{name}", text, buckets=_BUCKETS, registry=registry)
            for name, text in _TIMES.items()
        }
        registry.register(self)

    def collect(self) -> Iterator[Any]:
        stats = self._stats()
        for kind, table in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _TOTALS):
            yield from (kind(f"xpu_llm_{k}", text, getattr(stats, k)) for k, text in table.items())

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def record(self, usages: list[Usage], n: int) -> str:
        """Takes in a request's answers, `n` for each prompt, and describes them."""
        begun = [each for each in usages if each.answer_tokens]
        for each in begun:
            self._times["queued_seconds"].observe(each.queued_seconds)
            self._times["first_token_seconds"].observe(each.first_token_seconds)
            if further := each.answer_tokens - 1:
                seconds = each.seconds - each.first_token_seconds
                self._times["token_seconds"].observe(seconds / further)
        prompt = sum(each.prompt_tokens for each in usages[::n])
        cached = sum(each.cached_tokens for each in usages[::n])
        count = sum(each.answer_tokens for each in usages)
        line = f"prompt {prompt} tokens ({cached} cached), answer {count} tokens"
        if begun:
            first = min(each.first_token_seconds for each in begun)
            line += f", first after {first:.2f} s"
            if count > len(begun) and (seconds := max(e.seconds for e in begun) - first) > 0:
                line += f", then {(count - len(begun)) / seconds:.1f} tokens/s"
        return line

    def around(self, app: Any) -> Any:
        async def counted(scope: Any, receive: Any, send: Any) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            began, status, path = perf_counter(), 500, scope["path"]

            async def sent(message: Any) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, sent)
            finally:
                # Any path could come, and each label's value is kept for ever.
                self._requests.labels(path if path in self._paths else "other", status).inc()
                if path not in _POLLED or status != 200:
                    line = (
                        f"{scope['method']} {path:.80} {status} in {perf_counter() - began:.2f} s"
                    )
                    line += f": {scope[NOTE]:.300}" if NOTE in scope else ""
                    # A client's text must not start a line, or steer the terminal.
                    _LOG.info("%s", "".join(c if c.isprintable() else " " for c in line))

        return counted
