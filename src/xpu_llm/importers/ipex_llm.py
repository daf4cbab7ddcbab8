"""Reads ipex-llm's pickled sym_int4 checkpoints. docs/development/importers.md has their layout."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.contradictions import Expectations, shapes_of
from ..checkpoints.files import REMEDY
from ..checkpoints.json_files import read_object
from ..checkpoints.repository import Repository
from ..errors import CheckpointError
from ..quant.formats import FORMATS
from ..quant.matrix import PackedMatrix
from ..quant.tiles import TileFormat
from .imported import Imported, settle_ties

MARK = "bigdl_transformers_low_bit"
CONFIG_KEYS = (MARK, "bigdl_disk_embedding")
_BLOCK, _BLOCK_BYTES = 64, 34
_ZERO = 8
# ipex-llm multiplies some of these models' weights by constants before it packs them.
_RESCALED = ("minicpm", "rwkv")
_MERGED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "qkv": ("query", "key", "value")}
_SPLIT = {"gate_up_proj": ("gate_proj", "up_proj")}
# It pads the MLP of Qwen2 with zeros, to a multiple of this.
_MLP_STEP = 256
_INSTEAD = "Load the float model with load_in_low_bit, and save that with save_low_bit."


def low_bit_of(repository: Repository) -> Any:
    """The format that ipex-llm saved, or nothing if it did not write this checkpoint."""
    if repository.config.values.get("quantization_config"):
        return None
    # Only a folder would have this file, which saves asking the Hub.
    side = repository.place / "bigdl_config.json"
    return repository.config.values.get(MARK) or (side.is_file() and read_object(side).get(MARK))


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds more than tensors, so opening it could run code. "
            f"{_INSTEAD}"
        ) from error
    except MemoryError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). {REMEDY}") from error
    if not isinstance(state, dict) or not all(isinstance(each, Tensor) for each in state.values()):
        raise CheckpointError(f"{path} does not hold a state dict. {REMEDY}")
    return state


def _codes(blocks: Tensor) -> Tensor:
    """[..., block, byte] as [..., block, weight]."""
    return torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)


def _scales(blocks: Tensor) -> Tensor:
    return blocks[..., :2].contiguous().view(torch.float16)


def _has_known_layout(data: Tensor) -> bool:
    """The packer gives a block's largest weight the code 0, unless all of them are zero."""
    if data.ndim != 1 or len(data) % _BLOCK_BYTES:
        return False
    for blocks in data.view(-1, _BLOCK_BYTES).split(1 << 14):
        lowest, highest = _codes(blocks).aminmax(dim=-1)
        is_sound = (lowest == 0) | ((lowest == _ZERO) & (highest == _ZERO))
        if not (is_sound.all() and _scales(blocks).isfinite().all()):
            return False
    return True


class _Reader:
    def __init__(self, model: nn.Module, stored: dict[str, Tensor], place: Path) -> None:
        self._model, self._stored, self._place = model, stored, place
        self._shapes = shapes_of(model)

    def _refusal(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{name} in {self._place} {problem}. {_INSTEAD}")

    def _siblings(self, name: str, table: Mapping[str, tuple[str, ...]]) -> list[str]:
        *parent, module, leaf = ["", *name.split(".")]
        return [".".join([*parent[1:], part, leaf]) for part in table.get(module, ())]

    def _rearranged(self) -> dict[str, Tensor]:
        """Under the model's names. A row is a run of bytes, so flat data splits and joins too."""
        found = dict(self._stored)
        for name in self._stored.keys() - self._shapes.keys():
            parts = self._siblings(name, _MERGED)
            if parts and all(part in self._shapes for part in parts):
                merged, rows = found.pop(name), [self._shapes[part][0] for part in parts]
                step, rest = divmod(len(merged), sum(rows))
                if rest or not step:
                    raise self._refusal(name, f"does not split into {rows} rows")
                found.update(zip(parts, merged.split([step * each for each in rows]), strict=True))
        for name in self._shapes.keys() - self._stored.keys():
            parts = self._siblings(name, _SPLIT)
            if parts and all(part in found for part in parts):
                found[name] = torch.cat([found.pop(part) for part in parts])
        return found

    def _stored_shape(self, name: str, weights: int) -> tuple[int, ...]:
        rows, columns = self._shapes[name]
        module = name.rpartition(".")[0].rpartition(".")[2]
        if weights != rows * columns and module in ("gate_proj", "up_proj"):
            rows += -rows % _MLP_STEP
        elif weights != rows * columns and module == "down_proj":
            columns += -columns % _MLP_STEP
        if weights != rows * columns:
            wanted = list(self._shapes[name])
            raise self._refusal(name, f"holds {weights} weights, and the model's is {wanted}")
        return rows, columns

    def _unpadded(self, name: str, values: Tensor) -> Tensor:
        rows, columns = self._shapes[name]
        values = values.view(self._stored_shape(name, values.numel()))
        if values[rows:].any() or values[:, columns:].any():
            raise self._refusal(name, f"is larger than the model's {[rows, columns]}")
        return values[:rows, :columns]

    def _matrix(self, name: str, data: Tensor) -> PackedMatrix:
        if not isinstance(self._model.get_submodule(name.rpartition(".")[0]), nn.Linear):
            raise self._refusal(name, "is packed, and only linear layers can be imported")
        if not _has_known_layout(data):
            raise self._refusal(
                name,
                "is not in the sym_int4 layout that can be confirmed: it is damaged, was saved "
                "from a GPU, or comes from a later build of ipex-llm",
            )
        format, (rows, columns) = FORMATS["sym_int4"], self._shapes[name]
        assert isinstance(format, TileFormat)
        height, width = self._stored_shape(name, len(data) // _BLOCK_BYTES * _BLOCK)
        if width % _BLOCK:
            raise self._refusal(name, f"has rows of {width} weights, which are not whole blocks")
        blocks = data.view(height, -1, _BLOCK_BYTES)
        if (height, width) != (rows, columns):
            self._unpadded(name, _codes(blocks) != _ZERO)
        matrix = PackedMatrix.empty(format, rows, columns, "auto", data.device)
        for some, slab in matrix.slabs():
            part = blocks[some]
            scales = _scales(part).flatten(1).repeat_interleave(_BLOCK // format.scaling.group, 1)
            slab.copy_(format.pack(_codes(part).flatten(1)[:, :columns], {"scale": scales}))
        return matrix

    def read(self) -> dict[str, Tensor | PackedMatrix]:
        found: dict[str, Tensor | PackedMatrix] = {}
        expected = self._model.state_dict()
        for name, tensor in self._rearranged().items():
            is_matrix = len(self._shapes.get(name, ())) == 2
            if is_matrix and tensor.dtype == torch.uint8:
                found[name] = self._matrix(name, tensor)
            elif is_matrix and tensor.ndim == 2 and tensor.shape != self._shapes[name]:
                found[name] = self._unpadded(name, tensor.contiguous()).clone()
            elif name in expected or not name.endswith(("inv_freq", ".position_ids")):
                # A copy, which stays as it is when the file changes.
                found[name] = tensor.clone()
        return found


def _for_class(model: Any, stored: dict[str, Tensor], place: Path) -> dict[str, Tensor]:
    """Another class than the one that saved them may differ in the prefix, and in the head."""
    saved_from = getattr(getattr(model, "config", None), "architectures", None)
    if not saved_from or type(model).__name__ in saved_from:
        return stored
    prefix = f"{model.base_model_prefix}."
    if model.base_model is model:
        stored = {name.removeprefix(prefix): each for name, each in stored.items()}
    elif not any(name.startswith(prefix) for name in stored):
        stored = {prefix + name: each for name, each in stored.items()}
    own = {name.partition(".")[0] for name in model.state_dict()}
    left = {name for name in stored if name.partition(".")[0] not in own}
    Expectations(model, (), str(place)).check_unused(left)
    return {name: each for name, each in stored.items() if name not in left}


def read(model: nn.Module, repository: Repository) -> Imported:
    """The checkpoint's tensors for `model`, which is untied if they ask for that."""
    place, low_bit = repository.place, low_bit_of(repository)
    if low_bit != "sym_int4":
        raise CheckpointError(
            f"{place} holds ipex-llm's {low_bit} weights, and only sym_int4 can be imported. "
            f"{_INSTEAD}"
        )
    if str(model_type := repository.config.values.get("model_type")).startswith(_RESCALED):
        raise CheckpointError(f"ipex-llm changed the {model_type} weights in {place}. {_INSTEAD}")
    stored: dict[str, Tensor] = {}
    for path in repository.pickled_weights():
        stored |= _unpickle(path)
    tensors = _Reader(model, _for_class(model, stored, place), place).read()
    settle_ties(model, tensors)
    return Imported(str(place), model, tensors)
