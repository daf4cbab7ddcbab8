"""`xpu-llm serve`."""

import argparse
import gc
import ipaddress
import os
import signal
import socket
from dataclasses import replace

from ..explain import explain
from ..serving import check_installation
from ..serving.engine_types import EngineOptions
from .model import ModelOptions

_KEY_VARIABLE = "XPU_LLM_API_KEY"


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or "
            "--host."
        ) from error


def _engine_options(options: argparse.Namespace, name: str) -> EngineOptions:
    adapters = dict(each.split("=", 1) for each in options.adapter)
    if len({name, *adapters}) <= len(options.adapter):
        raise ValueError("Give the model and each --adapter a name of its own.")
    return EngineOptions(
        options.max_model_len,
        options.cache_tokens,
        options.max_batch_tokens,
        not options.no_batching,
        options.ignore_generation_config,
        "off" if options.no_speculation else "auto",
        adapters,
        options.tp,
        options.pp,
    )


def _keys(options: argparse.Namespace) -> list[str]:
    own = os.environ.get(_KEY_VARIABLE)
    keys = options.api_key or ([] if own is None else [own])
    # An unset variable in a script must not leave the server open.
    if not all(key.isascii() and key.split() == [key] for key in keys):
        raise ValueError(f"--api-key or {_KEY_VARIABLE} is empty, or is not one word of ASCII.")
    return keys


def _serve(options: argparse.Namespace) -> None:
    check_installation()
    from ..serving.app import Server
    from ..serving.guards import Access
    from ..serving.model import ServedModel
    from .serve_engine import open_engine

    chosen, name, keys = ModelOptions.of(options), options.name or options.model, _keys(options)
    settings = _engine_options(options, name)
    # Before the model loads, so that a busy port does not cost that wait.
    with _listen(options.host, options.port) as listener, open_engine(chosen, settings) as engine:
        host, port, *_ = listener.getsockname()
        is_local, model = ipaddress.ip_address(host).is_loopback, ServedModel(engine, name)
        # Other machines may know this one by any name, so a server for them checks only if told to.
        hosts = [options.host, *options.allowed_host] if is_local or options.allowed_host else None
        found = explain(engine.model)
        print(replace(found, low_bit=chosen.format_of(found)))
        lines = {"batching": "continuous" if settings.batches else "none: one request at a time"}
        lines |= engine.summary() | model.summary()
        if not (is_local or keys):
            lines["access"] = "for anyone who can reach this machine. --api-key would restrict it"
        print(*(f"{label:9} {text}" for label, text in lines.items()), sep="\n", end="\n\n")
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {name} at http://{address}:{port}/v1", flush=True)
        # A full collection would pause every answer while it walks PyTorch's objects.
        gc.freeze()
        Server(model, Access(hosts, options.allowed_origin, keys, options.max_queue)).run(
            [listener]
        )


def run(options: argparse.Namespace) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _serve(options)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
