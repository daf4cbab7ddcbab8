"""Transformers' OpenAI-compatible server, on one low-bit model. docs/serving.md is the manual.

The server has two processes. `app`, `handlers` and `engine` belong to the one that speaks HTTP, and
`worker` to the one that holds the model. They all need the `serve` extra, and this file does not.
"""

from dataclasses import dataclass
from importlib.util import find_spec

_PACKAGES = ("fastapi", "openai", "pydantic", "uvicorn")


@dataclass(frozen=True)
class Limits:
    """A number is chosen for the model and the machine if it is None."""

    request_tokens: int | None = None
    cache_tokens: int | None = None
    step_tokens: int | None = None
    batches: bool = True
    ignores_generation_config: bool = False


def check_installation() -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ValueError(
            f"Serving needs {', '.join(missing)}. In the folder of xpu_llm, run "
            'pip install ".[serve]"'
        )
