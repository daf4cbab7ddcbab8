"""Loads a float checkpoint's quantized copy from the cache, or makes it and puts it there."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from transformers import GenerationConfig

from .. import __version__
from ..checkpoints.json_files import read_object
from ..checkpoints.publishing import CONFIG, POINTER
from ..checkpoints.repository import Repository
from ..patches.generation.mtp import head_of
from .adapters import ADAPTER_CONFIG
from .model_cache import Entry, ModelCache
from .terminal import say

_PACKAGE = Path(__file__).parent.parent
_SOURCES = (CONFIG, "generation_config.json", "*.index.json", "*.safetensors", "*.bin")
# For a tensor's name, in the header and twice in the config, and for the rest of the config.
_BYTES_A_TENSOR, _OTHER_BYTES = 1000, 100_000
# A GPU's weights pass through the host's memory a shard at a time.
_SHARD_SIZE = "2GB"


def _identity(file: Path) -> Any:
    """Reading the weights would take as long as quantizing. Any write changes their ctime."""
    if file.suffix == ".json":
        return xxhash.xxh3_128_hexdigest(file.read_bytes())
    facts = file.stat()
    return [facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]


def _identities(folder: Path) -> dict[str, Any]:
    files = {file for pattern in _SOURCES for file in folder.glob(pattern)}
    for index in folder.glob("*.index.json"):
        files |= {folder / str(each) for each in read_object(index).get("weight_map", {}).values()}
    return {str(each): _identity(each) for each in files if each.is_file()}


def _code() -> list[Any]:
    """In a checkout, the quantizer changes while the version stays."""
    sources = sorted(
        file for part in ("quant", "loading") for file in _PACKAGE.glob(f"{part}/*.py")
    )
    digest = xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in sources))
    return [__version__, digest, torch.__version__, transformers.__version__]


def _key(files: dict[str, Any], recipe: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([files, recipe, _code()], sort_keys=True).encode())


def save(model: Any, folder: Path, **options: Any) -> None:
    """Transformers loads generation configs that it refuses to save, and many models have one."""
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_low_bit(folder, **options)
    finally:
        model.generation_config = own
    (folder / "generation_config.json").write_text(own.to_json_string(), encoding="utf-8")


def _folder_of(repository: Repository) -> Path | None:
    """None where more than its own files decide what loads."""
    config = repository.find(CONFIG)
    if config is None or POINTER in repository.config.values:
        return None
    return None if config.with_name(ADAPTER_CONFIG).exists() else config.parent.resolve()


def _restored(cache: ModelCache, entry: Entry, restore: Callable[..., Any]) -> Any:
    try:
        # Transformers would pass over one that is missing or damaged.
        generation = GenerationConfig.from_dict(
            read_object(entry.folder / "generation_config.json")
        )
        model = restore(entry.folder, generation_config=generation)
    except (OSError, ValueError) as error:
        say(f"The cached copy did not load, so the model is quantized again. ({error})")
        with suppress(OSError):
            cache.remove([entry])
        return None
    entry.mark_used()
    return model if entry.label() else None


def _keep(cache: ModelCache, key: str, label: dict[str, Any], model: Any) -> None:
    parts = filter(None, [model, head_of(model)])
    tensors = {each for part in parts for each in (*part.parameters(), *part.buffers())}
    needed = sum(each.nbytes + _BYTES_A_TENSOR for each in tensors) + _OTHER_BYTES
    try:
        cache.add(key, label, needed, lambda into: save(model, into, max_shard_size=_SHARD_SIZE))
    except Exception as error:
        # The model is loaded, and no fault of the cache is a reason to stop.
        say(f"The quantized model is not kept for the next start. {error}")
    else:
        say("The quantized model is kept for the next start. `xpu-llm cache` shows where.")


def load_once(
    repository: Repository,
    recipe: dict[str, Any],
    title: str,
    quantize: Callable[[], Any],
    restore: Callable[..., Any],
    keeps: bool,
) -> Any:
    """`recipe` is JSON of all else that changes the weights, and `title` says it in a few words."""
    cache = ModelCache()
    if not cache.limit or (folder := _folder_of(repository)) is None:
        return quantize()
    before = _identities(folder)
    entry = cache.find(_key(before, recipe))
    if entry and (model := _restored(cache, entry, restore)) is not None:
        model.name_or_path = model.config.name_or_path = repository.name
        return model
    model = quantize()
    # A download adds files. Any other change leaves it unknown which weights were read.
    is_local, after = Path(repository.name).is_dir(), _identities(folder)
    is_same = before == after if is_local else before.items() <= after.items()
    has_weights = any(not name.endswith(".json") for name in after)
    if keeps and is_same and has_weights and _folder_of(repository) == folder:
        name = str(folder) if is_local else repository.name
        _keep(cache, _key(after, recipe), {"model": name, "format": title}, model)
    return model
