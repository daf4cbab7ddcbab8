"""Finds a checkpoint's files, in a folder or on the Hub, and reads its JSON."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import errors, is_offline_mode
from huggingface_hub.utils import httpx
from transformers.utils import cached_file

from .. import internals
from ..errors import CheckpointError
from .files import REMEDY
from .json_files import JSON_REMEDY, read_object
from .publishing import POINTER

HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# compressed-tensors used the second until late 2024.
CONFIG_KEYS = ("quantization_config", "compression_config")
# AutoGPTQ, AutoAWQ and ModelOpt first described their weights in these alone.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


@dataclass(frozen=True)
class Entries:
    """A JSON object, and the file to blame for it."""

    values: dict[str, Any]
    file: Path

    def get(self, kind: type, *keys: str, default: Any = None) -> Any:
        """The value under the first of `keys` that has one."""
        for key in keys:
            if (value := self.values.get(key)) is not None:
                if type(value) is not kind:
                    raise self.damaged(f"has {key}={value!r:.60}, which is no {kind.__name__}")
                return value
        return default

    def need(self, kind: type, *keys: str) -> Any:
        if (value := self.get(kind, *keys)) is None:
            raise self.damaged(f"does not give {keys[0]}")
        return value

    def child(self, key: str) -> "Entries":
        return Entries(self.get(dict, key, default={}), self.file)

    def damaged(self, problem: str, remedy: str = JSON_REMEDY) -> CheckpointError:
        return CheckpointError(f"{self.file} {problem}. {remedy}")

    def unsupported(self, what: str, instead: str) -> ValueError:
        return ValueError(
            f"{self.file} asks for {what}, which xpu_llm cannot read. Use {instead}, or the "
            "model's float checkpoint with load_in_low_bit."
        )


def local(name: str | os.PathLike[str]) -> str:
    name = os.fspath(name)
    return str(Path(name).expanduser()) if name.startswith("~") else name


def hub_advice(error: BaseException) -> str:
    """What to do about a failed request. Logging in helps with only two of the causes."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def has(*kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in causes)

    detail = " ".join(str(causes[-1]).split())[:200]
    if has(errors.GatedRepoError):
        return "It is gated: accept its terms on its page on the Hub, and run `hf auth login`."
    if has(errors.RepositoryNotFoundError):
        return "The Hub shows no such model. Check the name. A private one needs `hf auth login`."
    if has(errors.HFValidationError):
        return "A name on the Hub is like org/repo."
    if is_offline_mode():
        return "The Hub was not asked, because HF_HUB_OFFLINE is set."
    if has(httpx.TransportError):
        return f"The Hub was not reached. Check the network, or any proxy. ({detail})"
    return f"It did not load from the Hub. ({detail})"


class Repository:
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.name = name
        self.hub = {key: arguments[key] for key in HUB_ARGUMENTS if key in arguments}
        self.place = Path(name, self.hub.get("subfolder") or "")
        copy = {key: arguments[key] for key in [internals.CONFIG_FILE_ARGUMENT] if key in arguments}
        values, _ = transformers.PreTrainedConfig.get_config_dict(name, **self.hub, **copy)
        self.config = Entries(values, self.place / "config.json")
        self._failures: dict[str, OSError] = {}

    def find(self, file: str) -> Path | None:
        try:
            found = cached_file(self.name, file, **self.hub)
        except OSError as error:
            self._failures[file] = error
            return None
        return Path(found) if found else None

    def entries(self, file: str) -> Entries | None:
        return Entries(read_object(path), path) if (path := self.find(file)) else None

    def quantization(self) -> Entries | None:
        """How the weights are quantized, with a `quant_method`. None if they are floats."""
        text, mlx = self.config.values.get("text_config"), self.config.values.get("quantization")
        is_mlx = isinstance(mlx, dict) and "bits" in mlx
        for values in (self.config.values, text if isinstance(text, dict) else {}):
            for key in CONFIG_KEYS:
                if isinstance(found := values.get(key), dict):
                    unnamed = "mlx" if is_mlx else "unknown"
                    method = "compressed-tensors" if key == "compression_config" else unnamed
                    return Entries({"quant_method": method} | found, self.config.file)
        if is_mlx:
            return Entries({"quant_method": "mlx"}, self.config.file)
        for file, method in SIDE_FILES.items() if self.config.values else ():
            if side := self.entries(file):
                return Entries({"quant_method": method} | side.values, side.file)
        return None

    def _whole_or_shards(self, whole: str, index: str) -> list[Path]:
        if found := self.find(whole):
            return [found]
        return self._shards(listed) if (listed := self.entries(index)) else []

    def _weights(self, stems: list[str], variant: str | None = None) -> list[Path]:
        """The safetensors files of the first of `stems` that has any."""
        infix = f".{variant}" if variant else ""
        for stem in stems:
            names = f"{stem}{infix}.safetensors", f"{stem}.safetensors.index{infix}.json"
            if paths := self._whole_or_shards(*names):
                return paths
        first = f"{stems[0]}{infix}.safetensors"
        raise CheckpointError(
            f"Found neither {self.place / first} nor an index of shards. Quantized weights are "
            f"read from safetensors files alone, so convert any .bin or .pt file. {REMEDY}"
        ) from self._failures.get(first)

    def foreign_weights(self, stems: list[str], variant: str | None) -> list[Path]:
        """As in Transformers, a file that the config names goes before the usual ones."""
        if (named := self.config.get(str, POINTER)) is None:
            return self._weights(stems, variant)
        if Path(named).name != named:
            raise self.config.damaged(f"has a {POINTER} that is not a file beside it")
        return self._weights([named.partition(".safetensors")[0]])

    def own_weights(self) -> list[Path]:
        """Those of our checkpoint, which are still staged if its save was cut short."""
        if (staged := self.config.get(str, POINTER)) is None:
            return self._weights(["model"])
        return sorted((self.place / staged).parent.glob("*.safetensors")) or [self.place / staged]

    def pickled_weights(self) -> list[Path]:
        if paths := self._whole_or_shards("pytorch_model.bin", "pytorch_model.bin.index.json"):
            return paths
        raise CheckpointError(f"{self.place / 'pytorch_model.bin'} is missing. {REMEDY}")

    def _shards(self, index: Entries) -> list[Path]:
        files = index.need(dict, "weight_map").values()
        if not all(isinstance(file, str) and Path(file).name == file for file in files):
            raise index.damaged("lists a shard that is not a file beside it")
        paths = []
        for file in sorted(set(files)):
            if (path := self.find(file)) is None:
                problem = f"lists {file}, which is missing"
                raise index.damaged(problem, REMEDY) from self._failures.get(file)
            paths.append(path)
        return paths
