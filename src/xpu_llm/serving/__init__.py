"""A server for one model, with OpenAI's and Anthropic's APIs. docs/serving.md is the manual.

An API of `apis/` asks the `model` for prompts, and the `engine` runs those on the scheduler.
`answer` turns their tokens into `events`, in the model's `styles`, which the API puts in its own
form. `app` needs the `serve` extra.
"""

from importlib.util import find_spec

_PACKAGES = ("fastapi", "llguidance", "prometheus_client", "pydantic", "uvicorn")


def check_installation() -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ValueError(
            f"Serving needs {', '.join(missing)}. In the folder of xpu_llm, run "
            'pip install ".[serve]"'
        )
