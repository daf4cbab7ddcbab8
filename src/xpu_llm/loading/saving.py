"""Writes a low-bit checkpoint."""

import inspect
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import internals
from ..checkpoints.files import hashes_of
from ..checkpoints.json_files import read_object
from ..checkpoints.publishing import CONFIG, OUR_WEIGHTS, WEIGHTS, matching, replacing, write_json
from ..errors import check_spelling
from ..patches.generation.mtp import head_of
from ..quant import PackedWeight
from ..quant.convert import packed_weights
from ..quant.matrix import PackedMatrix
from ..quant.stack import ExpertStack
from .adapting import settings_to_save
from .config import FORMAT_VERSION, METHOD
from .description import HEAD_PREFIX, IN_VERSION_2, attention_heads_of, checksum_of

_ANY_WEIGHTS = (*OUR_WEIGHTS, "pytorch_model*.bin")
_UNSUPPORTED = ("push_to_hub", "variant", "distributed_checkpoint")


def rope_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}


def segment_of(matrix: PackedMatrix | ExpertStack) -> dict[str, Any]:
    entry = {"format": matrix.format.name, "rows": matrix.rows, "columns": matrix.columns}
    if isinstance(matrix, ExpertStack):
        entry["experts"] = matrix.count
    return entry | {"extras": matrix.extras} if matrix.extras else entry


def _describe(model: nn.Module, hashes: dict[str, str]) -> dict[str, Any]:
    settings = asdict(settings_to_save(model))
    # The machine that loads the checkpoint chooses its own.
    del settings["backend"]
    segments = {name: segment_of(weight.matrix) for name, weight in packed_weights(model)}
    if (head := head_of(model)) is not None:
        segments |= {HEAD_PREFIX + n: segment_of(each.matrix) for n, each in packed_weights(head)}
    used = {each["format"] for each in segments.values()}
    rounded = {
        name: str(buffer.dtype).removeprefix("torch.")
        for name, buffer in rope_buffers(model).items()
        if buffer.dtype in (torch.float16, torch.bfloat16)
    }
    return {
        "quant_method": METHOD,
        # The lowest that can describe it, so that earlier releases open what they can.
        "format_version": 2 if head is None and used <= IN_VERSION_2 else FORMAT_VERSION,
        **settings,
        "attention_heads": attention_heads_of(model),
        "segments": segments,
        "rounded_buffers": rounded,
        "hashes": hashes,
    }


def _holds_our_checkpoint(folder: Path) -> bool:
    try:
        return read_object(folder / CONFIG)["quantization_config"]["quant_method"] == METHOD
    except (OSError, LookupError, TypeError):
        return False


def _with_offloaded(model: nn.Module) -> dict[str, Any]:
    """The state dict, with the data that accelerate's hooks hold."""
    state = model.state_dict(keep_vars=True)
    tied = getattr(model, "all_tied_weights_keys", {})
    absent = [name for name, each in state.items() if getattr(each, "is_meta", False)]
    for name in sorted(absent, key=tied.__contains__):
        path, _, attribute = name.rpartition(".")
        hook = internals.offload_hook_of(model.get_submodule(path))
        if hook is None:
            raise ValueError(f"{name} has no data, so it cannot be saved. Load the weights first.")
        held = state[tied[name]] if name in tied else hook.weights_map[attribute]
        state[name] = held.packed if isinstance(held, PackedWeight) else held
    return state


def _save(model: nn.Module, folder: Any, write: Callable[[Path], dict[str, Any]]) -> None:
    """`write` stores the tensors, and returns further entries of the quantization_config."""
    folder = Path(folder).expanduser()
    if matching(folder, _ANY_WEIGHTS) and not _holds_our_checkpoint(folder):
        raise FileExistsError(
            f"{folder} holds another model's weights, which this would replace. Choose another "
            "folder, or remove them first."
        )
    with replacing(folder) as staging:
        try:
            entries = write(staging)
        except SafetensorError as error:
            raise OSError(f"Could not write to {folder} ({error}). Is its disk full?") from error
        shards = sorted(staging.glob("*.safetensors"))
        hashes = {name: digest for shard in shards for name, digest in hashes_of(shard).items()}
        entries = _describe(model, hashes) | entries
        described = {"quantization_config": entries | {"checksum": checksum_of(entries)}}
        write_json(staging / CONFIG, read_object(staging / CONFIG) | described)


def save(
    model: nn.Module, stock_save: Callable[..., Any], folder: Any, options: dict[str, Any]
) -> None:
    """Save a Transformers model. A failure leaves an earlier checkpoint as it was."""
    check_spelling(options, inspect.signature(PreTrainedModel.save_pretrained).parameters)
    if unsupported := [name for name in _UNSUPPORTED if options.get(name)]:
        raise ValueError(f"A low-bit checkpoint is saved to a folder, without {unsupported[0]}.")

    def write(staging: Path) -> dict[str, Any]:
        state = options.get("state_dict") or _with_offloaded(model)
        if (head := head_of(model)) is not None:
            state = {**state, **head.state_dict(prefix=HEAD_PREFIX, keep_vars=True)}
        # The original format may split or transpose tensors, which packed data cannot take.
        stock_save(staging, **options | {"state_dict": state, "save_original_format": False})
        return {}

    if options.get("is_main_process", True):
        _save(model, folder, write)


def save_module(model: nn.Module, folder: Any) -> None:
    """Save any other module, which has no config of its own."""
    place = Path(folder).expanduser()
    if (place / CONFIG).exists() and not _holds_our_checkpoint(place):
        raise FileExistsError(
            f"This would replace the {CONFIG} in {folder}. Choose another folder."
        )

    def write(staging: Path) -> dict[str, Any]:
        tensors, tied, firsts, storages = {}, {}, dict[int, str](), set()
        for name, tensor in _with_offloaded(model).items():
            if not isinstance(tensor, Tensor):
                raise ValueError(f"{name} is not a tensor, so it cannot be saved.")
            if (first := firsts.setdefault(id(tensor), name)) != name:
                tied[name] = first
                continue
            # The format has no views.
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
            storages.add(storage)
        save_file(tensors, staging / WEIGHTS)
        write_json(staging / CONFIG, {})
        return {"tied": tied}

    _save(model, folder, write)
