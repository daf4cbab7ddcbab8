"""`xpu-llm serve`."""

import argparse
import signal
import socket

from . import model, values

SUMMARY = "serve a low-bit model through an OpenAI-compatible API"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser)
    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="by default, %(default)s: this machine only")
    add(
        "--port", type=values.port, default=8000, help="by default, %(default)s; 0 takes a free one"
    )
    add("--name", help="what requests call the model; by default, MODEL")
    for option, meaning in {
        "--max-model-len": "in a prompt and its answer; by default, the model's limit",
        "--cache-tokens": "in the cache of all requests; by default, by the free memory",
        "--max-batch-tokens": "in one step; with fewer, a new prompt delays the others less",
    }.items():
        add(option, type=values.count, metavar="N", help=f"the most tokens {meaning}")
    add("--no-batching", action="store_true", help="run one request at a time")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or "
            "--host."
        ) from error


def _serve(options: argparse.Namespace) -> None:
    from ..serving import Limits, check_installation

    check_installation()
    chosen = model.ModelOptions.of(options)
    if options.no_batching and (options.cache_tokens or options.max_batch_tokens):
        raise ValueError("--cache-tokens and --max-batch-tokens do not go with --no-batching.")
    limits = Limits(
        options.max_model_len,
        options.cache_tokens,
        options.max_batch_tokens,
        not options.no_batching,
    )
    # Before the model loads, so that a busy port does not cost that wait.
    with _listen(options.host, options.port) as listener:
        from transformers.dynamic_module_utils import init_hf_modules

        from ..serving.app import serve

        if chosen.trust_remote_code:
            # The tokenizer comes by pickle, which has to import its class.
            init_hf_modules()
        serve(chosen.load, options.name or options.model, limits, listener)


def run(options: argparse.Namespace) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _serve(options)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
