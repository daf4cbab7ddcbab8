"""A LoRA adapter that PEFT has saved, for `--adapter` or as MODEL."""

import re
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any

from transformers.utils import cached_file

from ..checkpoints.json_files import read_object
from ..checkpoints.repository import Entries, hub_advice, local

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def _has(name: str, file: str) -> bool:
    """This also downloads it."""
    try:
        return bool(cached_file(name, file))
    except OSError:
        return False


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Entries

    @classmethod
    def at(cls, name: str) -> "Adapter":
        """Raises for one that cannot run, before the model has cost its wait."""
        path = Path(name := local(name))
        if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            if not (file := path / ADAPTER_CONFIG).is_file():
                raise ValueError(
                    f"There is no {file}. Give --adapter the folder that PEFT or TRL has saved."
                )
        else:
            try:
                file = Path(cached_file(name, ADAPTER_CONFIG))
            except OSError as error:
                raise ValueError(f"There is no adapter {name}. {hub_advice(error)}") from error
        config = Entries(read_object(file), file)
        # Others need PEFT's own `generate`, or its forward.
        if config.get(str, "peft_type") != "LORA" or config.values.get("alora_invocation_tokens"):
            raise ValueError(f"{name} is not plain LoRA or DoRA. Load it in Python, with PEFT.")
        if not find_spec("peft"):
            raise ValueError("An adapter needs PEFT. Run `pip install peft`.")
        if not any(_has(name, each) for each in _WEIGHTS):
            raise ValueError(f"The adapter {name} has no {_WEIGHTS[0]}.")
        return cls(name, config)

    def base(self) -> str:
        base = self.config.get(str, "base_model_name_or_path")
        if not base or (Path(base).is_absolute() and not Path(base).exists()):
            problem = f"is for {base}, which is not on this machine" if base else "names no model"
            raise ValueError(
                f"The adapter {self.name} {problem}. Give its model as MODEL, and add --adapter "
                f"{self.name}."
            )
        return base

    def has_tokenizer(self) -> bool:
        """Trainers save theirs, whose chat template may be new."""
        return _has(self.name, "tokenizer_config.json")

    def add_to(self, model: Any) -> None:
        from peft import LoraConfig, PeftModel

        problem = f"The adapter {self.name} does not fit this model"
        base = self.config.get(str, "base_model_name_or_path")
        remedy = f"It was trained on {base}." if base else "Give the one that it was trained on."
        folder = str(self.config.file.parent)
        try:
            config = LoraConfig.from_pretrained(folder, inference_mode=True)
            # PEFT only warns of weights that it has found no place for.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Found .* adapter keys")
                report = PeftModel(model, config).load_adapter(
                    folder, "default", torch_device="cpu"
                )
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{problem} ({shorten(str(error), 250)}). {remedy}") from error
        if odd := [*report.missing_keys, *report.unexpected_keys]:
            raise ValueError(f"{problem}: only one of them has {min(odd)}. {remedy}")
        model.eval()
