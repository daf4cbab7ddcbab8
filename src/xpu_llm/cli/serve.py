"""`xpu-llm serve`."""

import argparse
import gc
import ipaddress
import signal
import socket

from ..explain import explain
from ..serving import Limits, check_installation
from .model import ModelOptions, context_of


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
    check_installation()
    from ..serving.app import Server
    from ..serving.texts import Engine

    chosen = ModelOptions.of(options)
    limits = Limits(
        options.max_model_len,
        options.cache_tokens,
        options.max_batch_tokens,
        not options.no_batching,
        options.ignore_generation_config,
    )
    # Before the model loads, so that a busy port does not cost that wait.
    with _listen(options.host, options.port) as listener:
        host, port, *_ = listener.getsockname()
        # Other machines may know this one by any name, so a server for them checks only if told to.
        checks = ipaddress.ip_address(host).is_loopback or options.allowed_host
        hosts = [options.host, *options.allowed_host] if checks else None
        (model, tokenizer), name = chosen.load(), options.name or options.model
        context_of(model.config, options.max_model_len, "--max-model-len")
        print(explain(model))
        with Engine(model, tokenizer, limits) as engine:
            print(f"batching  {'continuous' if limits.batches else 'none: one request at a time'}")
            print(f"context   {engine.longest} tokens\n")
            address = f"[{host}]" if ":" in host else host
            print(f"Serving {name} at http://{address}:{port}/v1", flush=True)
            # A full collection would pause every answer while it walks PyTorch's objects.
            gc.freeze()
            Server(engine, name, hosts).run([listener])


def run(options: argparse.Namespace) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _serve(options)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
