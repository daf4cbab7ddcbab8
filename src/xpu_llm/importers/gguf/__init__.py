"""Reads GGUF files. docs/gguf.md lists the types and architectures."""

from pathlib import Path
from typing import Any

import gguf
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.pytorch_utils import Conv1D

from ...quant.matrix import PackedMatrix
from ...quant.recipe import matches
from ..imported import Imported, skeleton
from .config import ARCHITECTURES, Architecture, architecture_of, read_config
from .header import Header, Stored, damaged, read_header, unsupported
from .rope import FACTOR_TENSORS
from .tensors import check_type, notes_on, read_floats, read_matrix, unpaired_rows
from .tokenizer import Vocabulary

_NO_TOKENIZER = "the file holds no tokenizer: load the original model's with AutoTokenizer"


def _is_transposed(model: Any, name: str) -> bool:
    module, _, leaf = name.rpartition(".")
    return leaf == "weight" and isinstance(model.get_submodule(module), Conv1D)


def _match_tensors(header: Header, architecture: str, model: Any) -> dict[str, Stored]:
    """The file's tensor for each of the model's, all checked before any is read."""
    member = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, model.config.num_hidden_layers)
    left = dict(header.tensors)
    if hasattr(model.config, "rope_parameters"):
        left = {name: each for name, each in left.items() if name not in FACTOR_TENSORS}
    found = {}
    for name, expected in model.state_dict().items():
        if name in model.all_tied_weights_keys:
            continue
        suffixes = ".weight", ".bias"
        # The package knows GPT-2's names only as they are in the bare model.
        bare = name.removeprefix(f"{model.base_model_prefix}.")
        theirs = names.get_name(name, suffixes) or names.get_name(bare, suffixes) or name
        if theirs not in left:
            raise damaged(header.path, f"it lacks {theirs}")
        found[name] = stored = left.pop(theirs)
        check_type(stored)
        shape = list(expected.shape)[:: -1 if _is_transposed(model, name) else 1]
        if list(stored.shape) != shape:
            cause = f"{theirs} is {list(stored.shape)}, but its metadata makes it {shape}"
            raise damaged(stored.path, cause)
    if left:
        raise unsupported(header.path, f"a {type(model).__name__} has no place for {min(left)!r}")
    return found


def _stays_float(model: Any, name: str, stored: Stored, keep: list[str]) -> bool:
    sharing = [name, *(a for a, b in model.all_tied_weights_keys.items() if b == name)]
    is_kept = any(matches(each.removesuffix(".weight"), keep) for each in sharing)
    return is_kept or len(stored.shape) != 2 or stored.type == gguf.GGMLQuantizationType.F32


def _read(
    model: Any, architecture: Architecture, name: str, stored: Stored, as_floats: bool
) -> Tensor | PackedMatrix:
    order = None
    if name.split(".")[-2] in architecture.paired:
        order = unpaired_rows(stored.shape[0], model.config.head_dim)
    if not as_floats:
        return read_matrix(stored, order)
    values = read_floats(stored, order)
    if name.endswith("norm.weight"):
        values -= architecture.norm_offset
    return values.T.contiguous() if _is_transposed(model, name) else values


def check(header: Header, mmproj: Header | None = None) -> None:
    """Raise whatever `read` would for these headers. No tensor is read, so they may be remote."""
    architecture = architecture_of(header)
    tensors = {name: each for name, each in header.tensors.items() if name not in FACTOR_TENSORS}
    bare = Header(header.path, header.values, tensors)
    empty = skeleton(AutoModelForCausalLM, read_config(bare, architecture))
    _match_tensors(bare, architecture, empty)


def read(
    stock: Any, path: Path, keep: list[str], with_tokenizer: bool, mmproj: Path | None = None
) -> tuple[Imported, Any]:
    """The weights, with floats for the modules in `keep`, and the tokenizer."""
    header = read_header(path)
    architecture = architecture_of(header)
    config = read_config(header, architecture)
    empty = skeleton(stock, config)
    matched = _match_tensors(header, architecture, empty)

    vocabulary = Vocabulary(header, config.vocab_size)
    special = {f"{role}_token_id": vocabulary.id_of(role) for role in ("bos", "eos", "pad")}
    empty.config.update(special)
    empty.generation_config = generation = GenerationConfig.from_model_config(empty.config)
    generation.suppress_tokens = vocabulary.ids_in("suppress_tokens") or None
    if (endings := vocabulary.ending_ids()) not in ([], [generation.eos_token_id]):
        generation.eos_token_id = endings
    tokenizer = None
    if with_tokenizer and not vocabulary.is_absent:
        tokenizer = vocabulary.tokenizer(architecture, config.max_position_embeddings)

    tensors = {
        name: _read(
            empty, ARCHITECTURES[architecture], name, each, _stays_float(empty, name, each, keep)
        )
        for name, each in matched.items()
    }
    notes = notes_on(matched[name] for name in tensors if isinstance(tensors[name], PackedMatrix))
    notes += [_NO_TOKENIZER] * vocabulary.is_absent
    return Imported(str(path), empty, tensors, notes), tokenizer
