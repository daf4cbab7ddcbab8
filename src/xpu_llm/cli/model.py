"""MODEL and its options, for every command that loads one."""

import argparse
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from xpu_llm_cli.arguments import DEFAULT_FORMAT, KEEP_WEIGHTS


@dataclass(frozen=True)
class ModelOptions:
    model: str
    low_bit: str | None = None
    kv_cache: str = "auto"
    device: str | None = None
    backend: str = "auto"
    dtype: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def of(cls, options: argparse.Namespace) -> "ModelOptions":
        """Raises for whatever is wrong that can be seen without reading the model."""
        self = cls(**{field.name: getattr(options, field.name) for field in fields(cls)})
        self._check()
        return self

    @property
    def _path(self) -> Path:
        return Path(self.model).expanduser()

    @property
    def _is_gguf(self) -> bool:
        return self._path.is_file()

    @property
    def _format(self) -> str | None:
        return None if self.low_bit == KEEP_WEIGHTS else self.low_bit

    def _check(self) -> None:
        from ..settings import Settings

        Settings(self._format, kv_cache=self.kv_cache, backend=self.backend)
        self.best_device()
        is_path = self._path.is_absolute() or self.model.startswith(".")
        if (is_path or self._path.suffix == ".gguf") and not self._path.exists():
            raise ValueError(
                f"There is no {self.model}. Give a name on the Hub, a folder or a GGUF file."
            )
        if self._is_gguf and self._format:
            raise ValueError("A GGUF file keeps the formats that it has. Leave out --low-bit.")

    def best_device(self) -> str:
        import torch

        gpus = torch.xpu.device_count()
        device = torch.device(self.device or ("xpu" if gpus else "cpu"))
        if device.type == "xpu" and (device.index or 0) >= gpus:
            raise ValueError(
                f"PyTorch sees no {device}. Run `xpu-llm doctor`, or pass --device cpu."
            )
        return str(device)

    def load(self) -> tuple[Any, Any]:
        """The optimized model, on its device, and its tokenizer."""
        import torch

        from ..loading import AutoModelForCausalLM

        options: dict[str, Any] = {"kv_cache": self.kv_cache, "backend": self.backend}
        options["device_map"] = self.best_device()
        if self.dtype:
            options["dtype"] = getattr(torch, self.dtype)
        if self._is_gguf:
            model, own = AutoModelForCausalLM.from_gguf(
                self._path, with_tokenizer=not self.tokenizer, **options
            )
            return model, self._load_tokenizer() if own is None else own
        low_bit = self._format or (None if self.low_bit or self._is_low_bit() else DEFAULT_FORMAT)
        # First, because the weights can take minutes.
        tokenizer = self._load_tokenizer()
        model = AutoModelForCausalLM.from_pretrained(
            self.model, load_in_low_bit=low_bit, trust_remote_code=self.trust_remote_code, **options
        )
        return model, tokenizer

    def _is_low_bit(self) -> bool:
        from ..loading.importers import ipex_llm
        from ..loading.importers.repository import Repository, local
        from ..loading.json_files import readable

        with readable(local(self.model), {}) as arguments:
            repository = Repository(local(self.model), arguments)
        if not repository.config.values:
            raise ValueError(
                f"{self.model} has no config.json. Give a model's folder or a GGUF file."
            )
        return bool(repository.quantization() or ipex_llm.low_bit_of(repository))

    def _load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        from ..loading.importers.repository import local

        name = local(self.tokenizer or self.model)
        problem = f"{name} has no tokenizer that loads. Name the original model with --tokenizer."
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                name, trust_remote_code=self.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise ValueError(f"{problem} ({error})") from error
        # Without any files, Transformers makes up one that has little but special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError(problem)
        return tokenizer
