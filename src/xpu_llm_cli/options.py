"""The options that several commands share.

A class is a group of options, and a command is a class that inherits groups. Its docstring is its
help, and an attribute's name is the option's, and that of its value in the command's `run`.
"""

from collections.abc import Callable
from typing import Any

import typer

from . import values

DEFAULT_FORMAT = "sym_int4"
KEEP_WEIGHTS = "none"


def argument(metavar: str, help: str, default: Any = ...) -> Any:
    return typer.Argument(default, metavar=metavar, help=help, show_default=False)


def option(
    metavar: str,
    help: str,
    parser: Callable[[str], Any] | None = None,
    default: Any = None,
    names: str = "",
) -> Any:
    """A default of `...` makes it required, and a list as its annotation lets it be repeated."""
    # Typer passes a default through the parser too.
    parse = parser and (lambda text: parser(str(text)))
    is_shown = default not in (None, ...)
    return typer.Option(
        default, *names.split(), metavar=metavar, help=help, parser=parse, show_default=is_shown
    )


def flag(names: str, help: str, default: bool | None = False) -> Any:
    return typer.Option(default, *names.split(), help=help, show_default=False)


class Model:
    panel = "The model"
    model: str = argument(
        "MODEL", "A name on the Hub, a folder, a GGUF file, org/repo:Q4_K_M or a model of Ollama's."
    )
    kv_cache: str = option("KIND", "auto, normal, fp8, fp8_e5m2 or int8.", default="auto")
    device: str | None = option(
        "NAME", "cpu, xpu or xpu:N. By default, a GPU if there is one.", values.device
    )
    gpu_memory: float | None = option(
        "GB",
        "Experts that do not fit in this much run on the CPU. By default, what the GPU has.",
        values.gigabytes,
    )
    dtype: str | None = option(
        "NAME", "float32, float16 or bfloat16, for all that stays float.", values.dtype
    )
    trust_remote_code: bool = flag("--trust-remote-code", "Run the Python files that MODEL names.")


class LoadedModel(Model):
    low_bit: str | None = option(
        "FORMAT",
        f'Such as q6_k or Q8_0, bits a weight such as 3.5, or "{KEEP_WEIGHTS}" to keep the weights '
        f"as they are. By default, {DEFAULT_FORMAT} for floats.",
        values.low_bit,
    )
    backend: str = option("NAME", "auto, cpu, sycl or torch.", default="auto")
    tokenizer: str | None = option("NAME", "A name or a folder. By default, the model's own.")
    threads: int | None = option(
        "N", "CPU threads. By default, one for each core.", values.threads, names="--threads -t"
    )


class Json:
    json: bool = flag("--json", "Print the result as JSON.")
