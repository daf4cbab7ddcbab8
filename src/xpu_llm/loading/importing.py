"""Makes an optimized model of the tensors that an importer has read."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.mapped import MappedFiles
from ..checkpoints.repository import HUB_ARGUMENTS, Entries, Repository
from ..importers import gguf, hub
from ..importers.imported import Imported
from ..parallel import join
from ..quant.packed_data import PackedData
from ..quant.unstacked import Unstacked
from ..settings import Settings, add_notes
from .config import LowBitConfig
from .mtp import load_head
from .request import Request, requesting

_HUB_DEFAULTS = dict.fromkeys(HUB_ARGUMENTS) | {
    "force_download": False,
    "local_files_only": False,
    "subfolder": "",
}


def model_of(result: Any) -> Any:
    """With `output_loading_info`, it comes in a pair."""
    return result[0] if isinstance(result, tuple) else result


def _assemble(imported: Imported, settings: Settings, options: dict[str, Any]) -> Any:
    """`settings.low_bit` applies to the float weights. `options` go to `from_pretrained`."""
    packed = {k: each for k, each in imported.tensors.items() if isinstance(each, PackedData)}
    unstacked = {k: each for k, each in imported.tensors.items() if isinstance(each, Unstacked)}
    state = imported.tensors | {name: matrix.data for name, matrix in packed.items()}
    state |= {name: torch.empty(0, dtype=torch.uint8, device="cpu") for name in unstacked}
    folder = options.get("offload_folder")
    ranks = join(options, lambda: imported.model)
    request = Request(
        imported=packed,
        unstacked=unstacked,
        has_own_names=True,
        files=imported.files,
        stored=imported.stored,
        offload_folder=folder,
        ranks=ranks,
    )
    with requesting(request):
        result = type(imported.model).from_pretrained(
            None,
            config=imported.model.config,
            state_dict=state,
            quantization_config=LowBitConfig.of(settings),
            **options,
        )
    if settings.mixed_precision and packed:
        warnings.warn(
            f"mixed_precision leaves the low-bit weights of {imported.source} as they are. "
            "To choose their formats, load the float checkpoint with load_in_low_bit.",
            stacklevel=2,
        )
    add_notes(model_of(result), imported.notes)
    return result


def _release_replaced(model: Any, imported: Imported) -> None:
    """The model keeps the files mapped, also where it holds a cast or low-bit copy."""
    used = {each.data_ptr() for each in model.state_dict().values() if isinstance(each, Tensor)}
    mapped = MappedFiles(imported.files)
    for tensor in imported.tensors.values():
        if isinstance(tensor, Tensor) and tensor.data_ptr() not in used:
            mapped.release(tensor)


def import_folder(
    stock: Any,
    repository: Repository,
    quantization: Entries | None,
    settings: Settings,
    kwargs: dict[str, Any],
) -> Any:
    """Without a `quantization`, it is ipex-llm's. `kwargs` are those of `from_pretrained`."""
    imported, options = hub.read(stock, repository, quantization, kwargs)
    if settings.low_bit is not None:
        imported.notes.append(
            "load_in_low_bit applies only to the weights that the checkpoint stores as floats"
        )
    result = _assemble(imported, settings, options)
    model = model_of(result)
    _release_replaced(model, imported)
    model.name_or_path = model.config.name_or_path = repository.name
    if model.can_generate():
        model.adjust_generation_fn(
            kwargs.get("generation_config"),
            True,
            None,
            repository.name,
            **_HUB_DEFAULTS | repository.hub,
            trust_remote_code=kwargs.get("trust_remote_code"),
        )
    return result


def import_gguf(
    stock: Any,
    path: Path,
    settings: Settings,
    *,
    with_tokenizer: bool = True,
    mmproj: Path | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    keep = settings.modules_to_not_convert
    imported, tokenizer = gguf.read(stock, path, keep, with_tokenizer, mmproj)
    if attention := getattr(imported.model.config, "attn_implementation", None):
        options.setdefault("attn_implementation", attention)
    options.setdefault("generation_config", imported.model.generation_config)
    is_split = options.get("distributed_config") is not None
    result = _assemble(imported, settings, options)
    if imported.head and not is_split:
        load_head(model_of(result), imported.head)
    return result, tokenizer
