"""MODEL and its options, for every command that loads one."""

import argparse
import sys
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoTokenizer
from transformers.utils import logging

from xpu_llm_cli.options import DEFAULT_FORMAT, KEEP_WEIGHTS

from ..checkpoints.json_files import readable
from ..checkpoints.repository import Repository, local
from ..errors import CheckpointError
from ..importers import ipex_llm
from ..importers.gguf.finding import Found, find, find_if_gguf
from ..kv.memory import free_bytes
from ..loading import AutoModelForCausalLM
from ..loading.expert_split import CACHE_TOKENS
from ..quant.host_experts import routed_experts
from ..quant.recipe import Recipe
from ..settings import Settings
from .cache_sizes import CacheSizes
from .expert_places import host_experts, working_bytes
from .terminal import report_loaded, say, size
from .weight_sizes import empty_model, weight_sizes

_WHAT_A_MODEL_IS = "Give a name on the Hub, a folder or a GGUF file."


def context_of(config: Any, asked: int | None = None, option: str = "") -> int | None:
    """The most tokens in a sequence: the model's limit, if it has one, or fewer as `asked`."""
    text = config.get_text_config()
    own = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if own and asked and asked > own:
        raise ValueError(
            f"The model's context holds {own:,} tokens, not {asked:,}. Lower {option}."
        )
    return asked or own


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
    gpu_memory: float | None = None
    """In GB."""
    max_model_len: int | None = None
    cache_tokens: int | None = None
    threads: int | None = None

    @classmethod
    def of(cls, options: argparse.Namespace) -> "ModelOptions":
        """Raises for whatever is wrong that can be seen without reading the model."""
        self = cls(**{f.name: getattr(options, f.name) for f in fields(cls) if f.name in options})
        self.check()
        return self

    @property
    def path(self) -> Path:
        return Path(self.model).expanduser()

    @cached_property
    def gguf(self) -> Found | None:
        try:
            return (find if self.path.is_file() else find_if_gguf)(local(self.model), {})
        except FileNotFoundError as error:
            raise ValueError(str(error)) from error

    @property
    def _format(self) -> str | None:
        return None if self.low_bit == KEEP_WEIGHTS else self.low_bit

    def check(self) -> None:
        Settings(self._format, kv_cache=self.kv_cache, backend=self.backend)
        self.best_device()
        if self.gpu_memory is not None and self.device == "cpu":
            raise ValueError("--gpu-memory is for a GPU. Leave it out, or --device cpu.")
        is_path = self.path.is_absolute() or self.model.startswith(".")
        has_tag = ":" in self.model.removeprefix(self.path.drive)
        if (is_path or self.path.suffix == ".gguf") and not (has_tag or self.path.exists()):
            raise ValueError(f"There is no {self.model}. {_WHAT_A_MODEL_IS}")
        if self._format and self.gguf:
            raise ValueError("A GGUF file keeps the formats that it has. Leave out --low-bit.")

    def best_device(self) -> str:
        gpus = torch.xpu.device_count()
        device = torch.device(self.device or ("xpu" if gpus else "cpu"))
        if device.type == "xpu" and (device.index or 0) >= gpus:
            raise ValueError(
                f"PyTorch sees no {device}. Run `xpu-llm doctor`, or pass --device cpu."
            )
        return str(device)

    def memory(self) -> int:
        """The bytes that the model may take on its device."""
        if self.gpu_memory is None:
            return free_bytes(torch.device(self.best_device()))
        return int(self.gpu_memory * 1e9)

    def _has_experts(self) -> bool:
        if self.gguf:
            return any("_exps." in name for name in self.gguf.model.header().tensors)
        return bool(routed_experts(empty_model(self.repository(), self.trust_remote_code)))

    def _host_experts(self, recipe: Recipe) -> dict[str, int]:
        """Those that `fit` shows on the host."""
        device = torch.device(self.best_device())
        if device.type == "cpu" or not self._has_experts():
            return {}
        sizes = weight_sizes(self, {"": recipe})
        (weights,), empty = sizes.by_format.values(), sizes.empty
        usual = min(context_of(empty.config) or CACHE_TOKENS, CACHE_TOKENS)
        context_of(empty.config, self.max_model_len, "--max-model-len")
        tokens = self.cache_tokens or self.max_model_len or usual
        cache = CacheSizes(empty, sizes.cache_name(self.kv_cache, device))
        hosted = host_experts(weights, self.memory(), working_bytes(empty, cache, tokens))
        if hosted:
            say(
                f"{len(hosted)} of {len(weights.experts)} layers' experts "
                f"({size(sum(hosted.values()))}) will run on the CPU, which leaves {device} room "
                f"for {tokens:,} tokens."
            )
        return hosted

    def is_quantized_on_load(self) -> bool:
        if self.gguf:
            return False
        repository = self.repository()
        is_low_bit = repository.quantization() or ipex_llm.low_bit_of(repository)
        return not is_low_bit and self.low_bit != KEEP_WEIGHTS

    def load(self, **options: Any) -> tuple[Any, Any]:
        """The optimized model, on its device, and its tokenizer."""
        if self.threads:
            torch.set_num_threads(self.threads)
        options |= {"backend": self.backend, "device_map": self.best_device()}
        # Otherwise a converted model keeps the one that it was saved with.
        if self.kv_cache != "auto":
            options["kv_cache"] = self.kv_cache
        if self.dtype:
            options["dtype"] = getattr(torch, self.dtype)
        default = DEFAULT_FORMAT if self.is_quantized_on_load() else None
        # First, because the weights can take minutes.
        tokenizer = None if self.gguf and not self.tokenizer else self.load_tokenizer()
        recipe = Recipe(self._format or default, options.get("mixed_precision", False))
        if hosted := self._host_experts(recipe):
            options["device_map"] = {"": self.best_device()} | dict.fromkeys(hosted, "cpu")
        if self.gguf:
            model, own = AutoModelForCausalLM.from_gguf(
                self.model, with_tokenizer=tokenizer is None, **options
            )
            if tokenizer is None and own is None:
                raise ValueError(
                    f"{self.model} has no tokenizer. Name the original model with --tokenizer."
                )
            return model, tokenizer if own is None else own
        model, report = AutoModelForCausalLM.from_pretrained(
            self.model,
            load_in_low_bit=self._format or default,
            trust_remote_code=self.trust_remote_code,
            output_loading_info=True,
            **options,
        )
        # Loading lets nothing but a new head be missing, and no command trains one.
        if missing := report["missing_keys"]:
            raise CheckpointError(
                f"{self.model} was saved for another task, and has no head that generates text "
                f"({min(missing)}). Give a causal language model."
            )
        return model, tokenizer

    def load_and_report(self, **options: Any) -> tuple[Any, Any]:
        """`load`, which then says what it has loaded. Only a terminal gets progress bars."""
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        model, tokenizer = self.load(**options)
        report_loaded(self.model, model)
        return model, tokenizer

    def repository(self) -> Repository:
        name = local(self.model)
        try:
            with readable(name, {}) as arguments:
                repository = Repository(name, arguments)
        except OSError as error:
            if self.path.exists():
                raise
            raise ValueError(
                f"There is no folder {name}, and it did not load from the Hub. Check the name. A "
                f"private or gated model needs `hf auth login`. ({str(error).splitlines()[0]})"
            ) from error
        if not repository.config.values:
            raise ValueError(
                f"{self.model} has no config.json. Give a model's folder or a GGUF file."
            )
        kind, code = (repository.config.values.get(key) for key in ("model_type", "auto_map"))
        if isinstance(kind, str) and kind in CONFIG_MAPPING and not code:
            config = CONFIG_MAPPING[kind]
            # Transformers' own message lists some hundred classes.
            if config not in MODEL_FOR_CAUSAL_LM_MAPPING:
                raise ValueError(
                    f"{self.model} is a {kind} model, and the commands take only causal language "
                    "models. In Python, optimize_model takes any."
                )
        return repository

    def load_tokenizer(self) -> Any:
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
