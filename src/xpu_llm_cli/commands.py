"""The commands, and their own options."""

from pathlib import Path

from . import values
from .options import AdaptedModel, Json, LoadedModel, Model, argument, flag, option
from .serve import Serve

ANSWER_TOKENS, REASONING_TOKENS = 1024, 8192
EVAL_WINDOW = 512
REPORT_FILE = "xpu-llm-report.json"


class _Answers(AdaptedModel):
    panel = "The answer"
    system: str | None = option("TEXT", "A system message. By default, the model's own.")
    image: list[Path] = option("FILE", "A picture for the first message. Can be repeated.")
    think: bool | None = flag("--think/--no-think", "Turn a model's reasoning on or off.", None)
    max_new_tokens: int | None = option(
        "N",
        f"The most tokens in an answer. By default, {ANSWER_TOKENS}, or {REASONING_TOKENS} for a "
        "model that reasons.",
        values.count,
        names="--max-new-tokens -n",
    )
    max_model_len: int | None = option(
        "N",
        "The most tokens in a prompt and its answer. By default, the model's limit.",
        values.count,
        names="--max-model-len -c",
    )


class _Sampled(_Answers):
    panel = "Sampling, by default as the model's authors set it"
    temperature: float | None = option(
        "T", "0 always takes the likeliest token.", values.temperature
    )
    top_p: float | None = option("P", "Keep the likeliest tokens that add up to P.", values.share)
    top_k: int | None = option("K", "Keep the K likeliest tokens. 0 keeps all.", values.top_k)
    min_p: float | None = option("P", "Drop tokens below P times the likeliest.", values.share)
    repeat_penalty: float | None = option(
        "X", "Above 1, tokens that are in the context get less likely.", values.penalty
    )
    seed: int | None = option("N", "Makes sampling repeatable.", values.seed)


class Chat(_Sampled):
    """Talk with a model."""


class Generate(_Sampled):
    """Answer one prompt."""

    panel = _Answers.panel
    prompt: str = argument("PROMPT", 'It follows any piped text. "-" takes that text alone.')
    raw: bool = flag("--raw", "Continue PROMPT, without the chat template.")


class Run(_Sampled):
    """Chat, or answer a prompt if there is one."""

    prompt: str | None = argument("PROMPT", "It follows any piped text.", None)


class List(Json):
    """Show the models on this machine, and whether they fit in memory."""

    device: str | None = option("NAME", "cpu, xpu or xpu:N. By default, the GPU.", values.device)


class Cache(Json):
    """Show or clear the quantized copies that make a second start quick."""

    model: str | None = argument("MODEL", "Only the copies of this model.", None)
    clear: bool = flag("--clear", "Remove them. The models that they were made from stay.")


class Fit(Json, Model):
    """Tell which formats and context lengths fit in memory."""

    context: list[int] = option(
        "N...", "Lengths in tokens. By default, some up to the model's limit.", values.count
    )


class Convert(LoadedModel):
    """Save a model in a low-bit format."""

    panel = "Fitting in memory"
    out: Path = argument("OUT", "A new or empty folder.")
    fit: int | None = option(
        "SIZE", "Use as many bits as fit in this, such as 7GB, beside the context.", values.memory
    )
    context: int | None = option(
        "N",
        "The tokens that --fit leaves room for. By default, 8192 or the model's limit.",
        values.count,
    )


class Bench(Json, AdaptedModel):
    """Measure speed and memory."""

    prompt_tokens: int = option("N", "Tokens to prefill.", values.count, 512)
    new_tokens: int = option("N", "Tokens to decode.", values.count, 64)
    batch: int = option("N", "Sequences at once.", values.count, 1)
    runs: int = option("N", "Timed runs.", values.count, 3)


class Eval(Json, AdaptedModel):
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
    for each in (Chat, Generate, Run, Serve, List, Fit, Convert, Cache, Bench, Eval, Doctor)
}
