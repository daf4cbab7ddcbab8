"""What an `Engine` is asked for and what it gives, in tokens and in no API's terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..runtime.constraints import Constraint
from ..runtime.scores import TokenScore


class EngineError(RuntimeError):
    """The model could not go on, or the server is stopping."""


@dataclass(frozen=True)
class EngineOptions:
    """A number is chosen for the model and the machine if it is None."""

    request_tokens: int | None = None
    cache_tokens: int | None = None
    step_tokens: int | None = None
    batches: bool = True
    ignores_generation_config: bool = False
    speculation: Literal["auto", "off"] = "auto"
    """With "auto", an MTP head or else prompt lookup drafts, for as long as that saves time."""
    adapters: Mapping[str, str] = field(default_factory=dict)
    """The folder or Hub name of each LoRA adapter, by the name that jobs give it."""
    tp: int = 1
    pp: int = 1


@dataclass
class Job:
    prompt: list[int]
    max_tokens: int | None = None
    """0 only scores the prompt."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """Those fields of `Sampling` that it sets."""
    logit_bias: dict[int, float] = field(default_factory=dict)
    n: int = 1
    """Answers, which share the prompt. With a seed, each has its own draws, and they repeat."""
    logprobs: int | None = None
    """If set, each token gets a `TokenScore`, with this many of the likeliest tokens."""
    scores_prompt: bool = False
    """So do the prompt's tokens. This reads all of it, whatever the cache holds."""
    constraint: Constraint | None = None
    adapter: str | None = None
    images: list[bytes] = field(default_factory=list)
    """Files, such as PNG or JPEG. The prompt has `Engine.image_token` once for each."""


@dataclass(frozen=True)
class Delta:
    """What one answer has gained."""

    index: int
    """All answers to the first job come first."""
    tokens: list[int]
    """The token that ends an answer is its last."""
    scores: list[TokenScore] | None
    finish: Literal["stop", "length"] | None


@dataclass(frozen=True)
class Usage:
    """Of one answer, so far. Times count from `Engine.run`."""

    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that were not computed for its job."""
    answer_tokens: int
    queued_seconds: float
    first_token_seconds: float
    seconds: float


@dataclass(frozen=True)
class Stats:
    waiting: int
    running: int
    pages: int
    pages_used: int
    """By the answers under way."""
    pages_cached: int
    """Of prefixes that no answer holds."""
    page_tokens: int
    # Totals since the start.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    answer_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
