"""MODEL and its options, for every command that loads one."""

import argparse
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from xpu_llm_cli.options import DEFAULT_FORMAT, KEEP_WEIGHTS

from ..checkpoints.repository import Repository, local
from ..errors import CheckpointError
from ..explain import Explanation, explain
from ..importers import ipex_llm
from ..importers.gguf.finding import Found
from ..kv.memory import free_bytes
from ..loading import AutoModelForCausalLM
from ..loading.gguf_files import load_found
from ..quant.host_experts import routed_experts
from ..quant.llama_cpp_names import is_mix
from ..quant.recipe import Recipe
from ..settings import Settings
from . import sources
from .adapters import ADAPTER_CONFIG, Adapter
from .cache_sizes import CacheSizes
from .expert_places import host_experts, usual_context, working_bytes
from .pictures import VisionModel, load_processor
from .quantized_once import load_once
from .terminal import report_loaded, say, size
from .text import read_text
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


def _format_title(low_bit: Any) -> str:
    return f"{low_bit:g} bits a weight" if isinstance(low_bit, float) else str(low_bit)


@dataclass(frozen=True)
class ModelOptions:
    model: str
    low_bit: str | float | None = None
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
    calibration: str | None = None
    """A file, or "self"."""
    mixed_precision: bool = False
    lora: str | None = None
    with_vision: bool = False
    """`load` then gives a vision-language model and its processor."""
    fills_cache: bool = True

    @classmethod
    def of(cls, options: argparse.Namespace) -> "ModelOptions":
        """Raises for whatever is wrong that can be seen without reading the weights."""
        self = cls(**{f.name: getattr(options, f.name) for f in fields(cls) if f.name in options})
        self.check()
        if self.gguf or self.files.config.values or not self.files.find(ADAPTER_CONFIG):
            return self
        if self.lora:
            raise ValueError(f"{self.model} is an adapter itself. Give the model that it is for.")
        self = replace(self, model=Adapter.at(self.model).base(), lora=self.model)
        self.check()
        return self

    @property
    def path(self) -> Path:
        return Path(self.model).expanduser()

    @cached_property
    def gguf(self) -> Found | None:
        return sources.gguf_at(self.model)

    @cached_property
    def files(self) -> Repository:
        """Of a model of any kind. `repository` checks that it writes text."""
        return sources.repository_at(self.model)

    @cached_property
    def _adapter(self) -> Adapter | None:
        return Adapter.at(self.lora) if self.lora else None

    @property
    def auto_class(self) -> Any:
        return VisionModel if self.with_vision else AutoModelForCausalLM

    @property
    def _format(self) -> Any:
        return None if self.low_bit == KEEP_WEIGHTS else self.low_bit

    def check(self) -> None:
        Settings(self._format, kv_cache=self.kv_cache, backend=self.backend)
        self.best_device()
        if self.gpu_memory is not None and self.device == "cpu":
            raise ValueError("--gpu-memory is for a GPU. Leave it out, or --device cpu.")
        if not self.model:
            raise ValueError(f"MODEL is empty. {_WHAT_A_MODEL_IS}")
        is_path = self.path.is_absolute() or self.model.startswith(".")
        has_tag = ":" in self.model.removeprefix(self.path.drive)
        if (is_path or self.path.suffix == ".gguf") and not (has_tag or self.path.exists()):
            raise ValueError(f"There is no {self.model}. {_WHAT_A_MODEL_IS}")
        if self._format is not None and self.gguf:
            raise ValueError("A GGUF file keeps the formats that it has. Leave out --low-bit.")

    def seeing(self, has_pictures: bool) -> "ModelOptions":
        """With the vision tower, if it is needed or the model does not load without it."""
        if not has_pictures and (self.gguf or not sources.needs_vision_class(self.files)):
            return self
        if not self.gguf and not sources.takes_pictures(self.files):
            raise ValueError(f"{self.model} takes no pictures. Choose a vision-language model.")
        return replace(self, with_vision=True)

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
        return bool(routed_experts(empty_model(self)))

    def _host_experts(self, recipe: Recipe) -> dict[str, int]:
        """Those that `fit` shows on the host."""
        device = torch.device(self.best_device())
        if device.type == "cpu" or not self._has_experts():
            return {}
        sizes = weight_sizes(self, {"": recipe})
        (weights,), empty = sizes.by_format.values(), sizes.empty
        usual = usual_context(context_of(empty.config))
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

    def _calibration(self, tokenizer: Any) -> Any:
        if self.calibration in (None, "self"):
            return self.calibration
        if not (text := read_text(Path(self.calibration))).strip():
            raise ValueError(f"{self.calibration} is empty. Give --calibration some text.")
        return [getattr(tokenizer, "tokenizer", tokenizer)(text, verbose=False).input_ids]

    def _from_gguf(self, found: Found, tokenizer: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        settings = Settings(None, backend=options.pop("backend"), kv_cache=self.kv_cache)
        options.pop("kv_cache", None)
        if self.with_vision:
            try:
                found.with_projector(True)
            except FileNotFoundError as error:
                raise ValueError(
                    f"{self.model} takes no pictures: it has no mmproj file beside it."
                ) from error
        options |= {"with_tokenizer": tokenizer is None, "mmproj": self.with_vision}
        try:
            stock = AutoModelForCausalLM.stock
            model, own = load_found(stock, found, settings, use_kernels=False, **options)
        except ImportError as error:
            if not self.with_vision:
                raise
            raise ValueError("For its pictures, run `pip install pillow torchvision`.") from error
        if tokenizer is None and own is None:
            raise ValueError(
                f"{self.model} has no tokenizer. Name the original model with --tokenizer."
            )
        return model, tokenizer if own is None else own

    def _from_checkpoint(self, **options: Any) -> Any:
        model, report = self.auto_class.from_pretrained(
            self.model,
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
        return model

    def _quantized(self, recipe: Recipe, tokenizer: Any, options: dict[str, Any]) -> Any:
        rounding = {"load_in_low_bit": recipe.low_bit, "mixed_precision": recipe.mixed_precision}
        rounding["calibration"] = self._calibration(tokenizer)
        quantize = partial(self._from_checkpoint, **rounding, **options)
        # A model's own code can change, and an option that is unknown here can change the weights.
        has_code = self.trust_remote_code and "auto_map" in self.files.config.values
        if has_code or options.keys() - {"backend", "device_map", "kv_cache", "dtype"}:
            return quantize()
        # Each kind of device has its own search for scales.
        where = self.best_device().partition(":")[0], self.backend
        facts = rounding | {"dtype": self.dtype, "vision": self.with_vision, "where": where}
        traits = {"mixed": recipe.mixed_precision, "calibrated": self.calibration}
        title = [_format_title(recipe.low_bit), *(name for name in traits if traits[name])]
        restore = partial(self.auto_class.load_low_bit, **options | {"kv_cache": self.kv_cache})
        return load_once(self.files, facts, ", ".join(title), quantize, restore, self.fills_cache)

    def load(self, **options: Any) -> tuple[Any, Any]:
        """The optimized model, on its device and with its adapter, and its tokenizer."""
        if self.threads:
            torch.set_num_threads(self.threads)
        options |= {"backend": self.backend, "device_map": self.best_device()}
        # Otherwise a converted model keeps the one that it was saved with.
        if self.kv_cache != "auto":
            options["kv_cache"] = self.kv_cache
        if self.dtype:
            options["dtype"] = getattr(torch, self.dtype)
        adapter, quantizes = self._adapter, self.is_quantized_on_load()
        if (self.calibration or self.mixed_precision) and not quantizes:
            raise ValueError(
                "--calibration and --mixed-precision need a float MODEL, and a format to round to."
            )
        # First, because the weights can take minutes.
        tokenizer = None if self.gguf and not self._other_tokenizer else self.load_tokenizer()
        low_bit = DEFAULT_FORMAT if quantizes and self._format is None else self._format
        recipe = Settings(low_bit, mixed_precision=self.mixed_precision).recipe
        if hosted := self._host_experts(recipe):
            options["device_map"] = {"": self.best_device()} | dict.fromkeys(hosted, "cpu")
        if self.gguf:
            model, tokenizer = self._from_gguf(self.gguf, tokenizer, options)
        elif quantizes:
            model = self._quantized(recipe, tokenizer, options)
        else:
            model = self._from_checkpoint(load_in_low_bit=low_bit, **options)
        if adapter:
            adapter.add_to(model)
        return model, tokenizer

    def format_of(self, found: Explanation) -> Any:
        """As its user knows it. None for float weights."""
        if is_mix(self.low_bit):
            return str(self.low_bit).upper()
        return (self.gguf and sources.gguf_type(self.gguf)) or found.low_bit

    def load_and_report(self, **options: Any) -> tuple[Any, Any]:
        """`load`, which then says what it has loaded, and so builds the plan before any prompt."""
        model, tokenizer = self.load(**options)
        low_bit = self.format_of(found := explain(model))
        title = " + ".join(found.formats) if isinstance(low_bit, dict) else low_bit
        name = f"{self.model} with {self.lora}" if self.lora else self.model
        report_loaded(name, _format_title(title or "float weights"), found)
        return model, tokenizer

    def repository(self) -> Repository:
        if not self.files.config.values:
            raise ValueError(
                f"{self.model} has no config.json. Give a model's folder or a GGUF file."
            )
        if not self.with_vision:
            sources.check_generates(self.files, self.model)
        return self.files

    @cached_property
    def _other_tokenizer(self) -> str | None:
        adapter = None if self.tokenizer or self.with_vision else self._adapter
        return adapter.name if adapter and adapter.has_tokenizer() else self.tokenizer

    def load_tokenizer(self) -> Any:
        name = local(self._other_tokenizer or self.model)
        if self.with_vision:
            return load_processor(name, self.trust_remote_code)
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
