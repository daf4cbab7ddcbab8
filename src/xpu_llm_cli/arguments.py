"""The commands and their arguments."""

from argparse import ArgumentParser
from pathlib import Path

from . import values

DEFAULT_FORMAT = "sym_int4"
KEEP_WEIGHTS = "none"
EVAL_WINDOW = 512


def _model(parser: ArgumentParser, loads: bool = True) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a name on the Hub, a folder, a GGUF file, org/repo:Q4_K_M or one of Ollama's models",
    )
    add = parser.add_argument_group("the model").add_argument
    if loads:
        add(
            "--low-bit",
            metavar="FORMAT",
            help=f'such as q6_k or sym_int8, or "{KEEP_WEIGHTS}" to keep the weights as they are; '
            f"by default, {DEFAULT_FORMAT} for floats",
        )
        add("--backend", default="auto", metavar="NAME", help="auto, cpu, sycl or torch")
        add("--tokenizer", metavar="NAME", help="a name or a folder; by default, the model's own")
    add("--kv-cache", default="auto", metavar="KIND", help="auto, normal, fp8, fp8_e5m2 or int8")
    add("--device", type=values.device, help="cpu, xpu or xpu:N; by default, a GPU if there is one")
    add(
        "--gpu-memory",
        type=values.gigabytes,
        metavar="GB",
        help="experts that do not fit in this much run on the CPU; by default, what the GPU has",
    )
    add(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="of all that stays float; by default, the checkpoint's",
    )
    add("--trust-remote-code", action="store_true", help="run the Python files that MODEL names")


def _answers(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the answer").add_argument
    add("--system", metavar="TEXT", help="a system message; by default, the template's own")
    add(
        "--max-new-tokens",
        type=values.count,
        default=1024,
        metavar="N",
        help="the most tokens in an answer; by default, %(default)s",
    )
    add(
        "--max-model-len",
        type=values.count,
        metavar="N",
        help="the most tokens in a prompt and its answer; by default, the model's limit",
    )
    add(
        "--temperature",
        type=values.temperature,
        metavar="T",
        help="0 always takes the likeliest token; by default, as the model's authors set it",
    )
    add("--seed", type=values.seed, metavar="N", help="makes sampling repeatable")


def _generate(parser: ArgumentParser) -> None:
    _model(parser)
    parser.add_argument(
        "prompt", metavar="PROMPT", help='follows any piped text; "-" for standard input alone'
    )
    parser.add_argument("--raw", action="store_true", help="continue PROMPT, without the template")
    _answers(parser)


def _chat(parser: ArgumentParser) -> None:
    _model(parser)
    _answers(parser)


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _fit(parser: ArgumentParser) -> None:
    _model(parser, loads=False)
    parser.add_argument(
        "--context",
        type=values.count,
        nargs="+",
        metavar="N",
        help="lengths in tokens; by default, some up to the model's limit",
    )
    _json(parser)


def _convert(parser: ArgumentParser) -> None:
    _model(parser)
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="a new or empty folder")
    add(
        "--calibration",
        metavar="FILE",
        help='round better, by a text file, or with "self" by the model\'s own samples',
    )
    add("--mixed-precision", action="store_true", help="give the most sensitive weights more bits")


def _bench(parser: ArgumentParser) -> None:
    _model(parser)
    for option, default, meaning in (
        ("--prompt-tokens", 512, "tokens to read"),
        ("--new-tokens", 64, "tokens to write"),
        ("--batch", 1, "sequences at once"),
        ("--runs", 3, "timed runs"),
    ):
        text = f"{meaning}; by default, {default}"
        parser.add_argument(option, type=values.count, default=default, metavar="N", help=text)
    _json(parser)


def _eval(parser: ArgumentParser) -> None:
    _model(parser)
    add = parser.add_argument
    add("--text", type=Path, required=True, metavar="FILE", help="the text to predict")
    add("--against", metavar="MODEL", help="also compare with this model, its weights as they are")
    add("--tokens", type=values.count, metavar="N", help="score only the text's first N tokens")
    add(
        "--window",
        type=values.count,
        metavar="N",
        help=f"the tokens that the model sees at once; by default, {EVAL_WINDOW}",
    )
    _json(parser)


def _serve(parser: ArgumentParser) -> None:
    _model(parser)
    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="by default, %(default)s: this machine only")
    add(
        "--port", type=values.port, default=8000, help="by default, %(default)s; 0 takes a free one"
    )
    add(
        "--allowed-host",
        type=values.host_name,
        action="append",
        default=[],
        metavar="NAME",
        help="a name that requests may have as their Host, such as a proxy's; can be repeated",
    )
    add("--name", help="what requests call the model; by default, MODEL")
    for option, meaning in {
        "--max-model-len": "in a prompt and its answer; by default, the model's limit",
        "--cache-tokens": "in the cache of all requests; by default, by the free memory",
        "--max-batch-tokens": "in one step; with fewer, a new prompt delays the others less",
    }.items():
        add(option, type=values.count, metavar="N", help=f"the most tokens {meaning}")
    add("--no-batching", action="store_true", help="run one request at a time")
    add(
        "--ignore-generation-config",
        action="store_true",
        help="take only the tokens that end an answer from the model's generation config",
    )


def _doctor(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        type=Path,
        nargs="?",
        const=Path("xpu-llm-report.json"),
        metavar="FILE",
        help="also time a model, and write all to a file for a bug report; by default, %(const)s",
    )
    parser.add_argument("--model", help="the one to time; by default, a Llama of random weights")
    _json(parser)
    parser.add_argument(
        "--device", type=values.device, help="cpu, xpu or xpu:N; by default, the GPU"
    )
    parser.add_argument("--kernels", default="*", metavar="PATTERN", help='for example "gemv*"')


COMMANDS = {
    "generate": (_generate, "answer one prompt"),
    "chat": (_chat, "talk with a model"),
    "fit": (_fit, "tell which formats and context lengths fit in memory, from the config alone"),
    "convert": (_convert, "save a model in a low-bit format, so that it loads at once"),
    "bench": (_bench, "measure speed and memory"),
    "eval": (_eval, "measure perplexity on a text, and what quantizing has cost"),
    "serve": (_serve, "serve a low-bit model through an OpenAI-compatible API"),
    "doctor": (_doctor, "check the installation, and test and time the SYCL kernels"),
}


def parser() -> ArgumentParser:
    top = ArgumentParser("xpu-llm", description="Low-bit models on Intel GPUs and CPUs.")
    commands = top.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, (add_arguments, summary) in COMMANDS.items():
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    return top
