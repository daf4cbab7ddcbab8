"""`xpu-llm list`. It asks no server, and runs no model's own code."""

import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from rich.cells import cell_len, set_cell_size
from transformers.utils import logging

from xpu_llm_cli.options import DEFAULT_FORMAT

from ..checkpoints.json_files import read_object
from ..checkpoints.publishing import CONFIG, INDEX
from ..importers.gguf import ollama
from ..importers.gguf.places import Cached
from ..importers.gguf.tags import choices_in
from ..kv.memory import free_bytes
from ..settings import Settings
from . import sources
from .cache_sizes import CacheSizes
from .expert_places import host_experts, usual_context, working_bytes
from .model import ModelOptions, context_of
from .terminal import say, size
from .weight_sizes import weight_sizes


@dataclass(frozen=True)
class _Model:
    name: str
    source: str
    place: str
    """A MODEL that opens it without the Hub."""
    disk_bytes: int


def _ollamas() -> Iterator[_Model]:
    for name, manifest in ollama.manifests().items():
        count = 0
        # Its row will say that it does not load.
        with suppress(OSError, ValueError):
            own = ollama.pulled(manifest, name)
            count = sum(each.stat().st_size for each in (own.model, own.projector) if each)
        yield _Model(name, "Ollama", name, count)


def _in_repository(name: str) -> Iterator[_Model]:
    cached = Cached(name, {})
    choices = [each for each in choices_in(cached.sizes()) if each.is_model]
    for each in choices:
        is_unique = each.tag and [other.tag for other in choices].count(each.tag) == 1
        tag = each.tag if is_unique else each.files[0]
        yield _Model(f"{name}:{tag}", "Hub", str(cached.fetch(each.files)), each.size)
    sizes = (latest := Cached(name, {"revision": "main"})).sizes()
    for pattern in ("*.safetensors", "pytorch_model*.bin"):
        files = [each for each in sizes if "/" not in each and Path(each).match(pattern)]
        if files and CONFIG in sizes:
            folder = str(latest.fetch([CONFIG]).parent)
            yield _Model(name, "Hub", folder, sum(sizes[each] for each in files))
            break


def _from_the_hub() -> Iterator[_Model]:
    for folder in Path(constants.HF_HUB_CACHE).expanduser().glob("models--*"):
        with suppress(OSError):
            yield from _in_repository("/".join(folder.name.split("--")[1:]))


def _needs(chosen: ModelOptions, memory: int) -> tuple[int, str]:
    sources.check_answers(chosen.gguf or chosen.files, chosen.model)
    sizes = weight_sizes(chosen.seeing(False), {"": Settings(DEFAULT_FORMAT).recipe})
    (weights,), empty = sizes.by_format.values(), sizes.empty
    device = torch.device(chosen.best_device())
    cache = CacheSizes(empty, sizes.cache_name("auto", device))
    working = working_bytes(empty, cache, usual_context(context_of(empty.config)))
    if (needed := weights.total + working) <= memory:
        return needed, "yes"
    hosted = 0 if device.type == "cpu" else sum(host_experts(weights, memory, working).values())
    is_split = needed - hosted <= memory and hosted <= free_bytes(torch.device("cpu"))
    return needed, "with experts on the CPU" if is_split else "no"


def _verdict(chosen: ModelOptions, memory: int) -> dict[str, Any]:
    verbosity = logging.get_verbosity()
    # Transformers' remarks on a config would break up the table.
    logging.set_verbosity_error()
    try:
        if (index := chosen.path / INDEX).is_file():
            shards = set(read_object(index)["weight_map"].values())
            if not all(index.with_name(each).is_file() for each in shards):
                return {"needed_bytes": None, "fits": "partly downloaded"}
        needed, fits = _needs(chosen, memory)
    except sources.OtherTaskError:
        return {"needed_bytes": None, "fits": "not for chat"}
    except Exception as error:
        # One odd model must not hide the others.
        return {"needed_bytes": None, "fits": "`xpu-llm fit` tells why not", "error": str(error)}
    finally:
        logging.set_verbosity(verbosity)
    return {"needed_bytes": needed, "fits": fits}


def run(options: argparse.Namespace) -> int:
    models = sorted([*_ollamas(), *_from_the_hub()], key=lambda each: each.name.lower())
    machine = ModelOptions("", device=options.device)
    device, memory = machine.best_device(), machine.memory()
    rows: Iterator[dict[str, Any]] = (
        {"name": each.name, "source": each.source, "disk_bytes": each.disk_bytes}
        | _verdict(replace(machine, model=each.place), memory)
        for each in models
    )
    if options.json:
        print(json.dumps({"device": device, "free_bytes": memory, "models": list(rows)}, indent=2))
        return 0
    if not models:
        say(
            "There are no models in the Hub's cache or in Ollama's. To download a small one, run "
            "`xpu-llm chat HuggingFaceTB/SmolLM2-135M-Instruct`."
        )
        return 0
    # Each row takes a moment, so it shows as it comes.
    width = max(cell_len(each.name) for each in models)

    def show(name: str, source: str, disk: str, needs: str, fits: str) -> None:
        print(
            f"{set_cell_size(name, width)}  {source:6}  {disk:>9}  {needs:>9}  {fits}", flush=True
        )

    show("NAME", "FROM", "ON DISK", "NEEDS", "FITS")
    for row in rows:
        needs = size(row["needed_bytes"]) if row["needed_bytes"] else ""
        show(row["name"], row["source"], size(row["disk_bytes"]), needs, row["fits"])
    say(
        f"\n{device} has {size(memory)} free. NEEDS is for up to {usual_context(None):,} tokens, "
        f"with float weights as {DEFAULT_FORMAT}."
    )
    return 0
