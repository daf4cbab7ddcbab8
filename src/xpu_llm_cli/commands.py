"""The commands, and their own options."""

from pathlib import Path

from . import values
from .options import Json, LoadedModel, Model, argument, flag, option
from .serve import Serve

EVAL_WINDOW = 512
REPORT_FILE = "xpu-llm-report.json"


class _Answers(LoadedModel):
    panel = "The answer"
    system: str | None = option("TEXT", "A system message. By default, the model's own.")
    max_new_tokens: int = option("N", "The most tokens in an answer.", values.count, 1024)
    max_model_len: int | None = option(
        "N",
        "The most tokens in a prompt and its answer. By default, the model's limit.",
        values.count,
        names="--max-model-len --ctx-size -c",
    )
    temperature: float | None = option(
        "T", "0 always takes the likeliest token.", values.temperature, names="--temperature --temp"
    )
    seed: int | None = option("N", "Makes sampling repeatable.", values.seed)


class Chat(_Answers):
    """Talk with a model."""


class Generate(_Answers):
    """Answer one prompt."""

    prompt: str = argument("PROMPT", 'It follows any piped text. "-" takes that text alone.')
    raw: bool = flag("--raw", "Continue PROMPT, without the chat template.")


class Fit(Json, Model):
    """Tell which formats and context lengths fit in memory, without loading the model."""

    context: list[int] = option(
        "N...", "Lengths in tokens. By default, some up to the model's limit.", values.count
    )


class Convert(LoadedModel):
    """Save a model in a low-bit format."""

    panel = "Quantizing"
    out: Path = argument("OUT", "A new or empty folder.")
    calibration: str | None = option(
        "FILE", 'Round better, by a text file, or with "self" by the model\'s own samples.'
    )
    mixed_precision: bool = flag("--mixed-precision", "Give the most sensitive weights more bits.")


class Bench(Json, LoadedModel):
    """Measure speed and memory."""

    prompt_tokens: int = option("N", "Tokens to prefill.", values.count, 512)
    new_tokens: int = option("N", "Tokens to decode.", values.count, 64)
    batch: int = option("N", "Sequences at once.", values.count, 1)
    runs: int = option("N", "Timed runs.", values.count, 3)


class Eval(Json, LoadedModel):
    """Measure perplexity on a text, and what quantizing has cost."""

    text: Path = option("FILE", "The text to predict.", default=...)
    against: str | None = option("MODEL", "Also compare with this model, its weights as they are.")
    tokens: int | None = option("N", "Score only the text's first N tokens.", values.count)
    window: int | None = option(
        "N", f"The tokens that the model sees at once. By default, {EVAL_WINDOW}.", values.count
    )


class Doctor(Json):
    """Check the installation, and test and time the SYCL kernels."""

    report: Path | None = option(
        "[FILE]", f"Also time a model, and write a bug report. By default, to {REPORT_FILE}."
    )
    model: str | None = option(
        "MODEL", "The one to time. By default, a Llama of random weights.", names="--model"
    )
    device: str | None = option("NAME", "cpu, xpu or xpu:N. By default, the GPU.", values.device)
    kernels: str = option("PATTERN", 'For example "gemv*".', default="*")


COMMANDS: dict[str, type] = {
    each.__name__.lower(): each
    for each in (Chat, Generate, Serve, Fit, Convert, Bench, Eval, Doctor)
}
