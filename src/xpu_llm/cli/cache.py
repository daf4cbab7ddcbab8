"""`xpu-llm cache`."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from .model_cache import LIMIT_VARIABLE, Entry, ModelCache
from .terminal import size, table


def _described(entry: Entry) -> dict[str, Any]:
    label = entry.label() or {"model": "(unfinished)"}
    facts = {key: str(label.get(key, "")) for key in ("model", "format")}
    return facts | {"bytes": entry.size(), "last_used": entry.last_used()}


def _as_text(cache: ModelCache, models: list[dict[str, Any]]) -> str:
    rows = [["MODEL", "FORMAT", "SIZE", "LAST USED"]]
    for each in models:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(each["last_used"]))
        rows.append([each["model"], each["format"], size(each["bytes"]), used])
    held = size(sum(each["bytes"] for each in models)) if models else "nothing"
    limit = f"Its limit is {size(cache.limit)}" if cache.limit else "It is turned off"
    summary = f"{cache.folder} holds {held}. {limit}, which {LIMIT_VARIABLE} changes."
    return f"{table(rows)}\n\n{summary}" if models else summary


def run(options: argparse.Namespace) -> int:
    cache = ModelCache()
    entries = {each: _described(each) for each in reversed(cache.entries())}
    if options.model:
        names = options.model, str(Path(options.model).expanduser().resolve())
        entries = {each: facts for each, facts in entries.items() if facts["model"] in names}
        if not entries:
            raise ValueError(f"The cache has no {options.model}. `xpu-llm cache` lists its models.")
    models = list(entries.values())
    if options.clear and entries:
        cache.remove(entries)
    if options.json:
        report = {"folder": str(cache.folder), "limit_bytes": cache.limit}
        print(json.dumps(report | {"removed" if options.clear else "models": models}, indent=2))
    elif options.clear:
        print(f"Removed {size(sum(each['bytes'] for each in models))} from {cache.folder}.")
    else:
        print(_as_text(cache, models))
    return 0
