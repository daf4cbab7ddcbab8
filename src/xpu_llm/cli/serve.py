"""`xpu-llm serve`."""

import argparse
import ipaddress
import signal
import socket

from . import model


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
        options.ignore_generation_config,
    )
    # Before the model loads, so that a busy port does not cost that wait.
    with _listen(options.host, options.port) as listener:
        from transformers.dynamic_module_utils import init_hf_modules

        from ..serving.app import serve

        if chosen.trust_remote_code:
            # The tokenizer comes by pickle, which has to import its class.
            init_hf_modules()
        # Other machines may know this one by any name, so a server for them checks only if told to.
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        hosts = [options.host, *options.allowed_host] if is_local or options.allowed_host else None
        serve(chosen.load, options.name or options.model, limits, listener, hosts)


def run(options: argparse.Namespace) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _serve(options)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
