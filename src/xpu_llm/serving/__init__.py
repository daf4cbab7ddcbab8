"""An OpenAI-compatible server for one model. docs/serving.md is the manual.

An API of `apis/` makes a `Job` of a request. The `engine` runs that on the scheduler and gives its
answer as `events`, which the API puts in its own form. `app` needs the `serve` extra.
"""

from dataclasses import dataclass
from importlib.util import find_spec

_PACKAGES = ("fastapi", "pydantic", "uvicorn")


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
