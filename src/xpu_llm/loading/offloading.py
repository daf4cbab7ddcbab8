"""Serves a `device_map` that names "disk", or "cpu" beside a GPU.

Transformers would read such weights from the checkpoint for each call, as floats. We load them like
the others instead, and then move them: to mapped files, which the system pages in and out, and
under accelerate's hooks if a GPU runs them.
"""

import mmap
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model
from huggingface_hub.constants import HF_HOME
from torch import Tensor, nn

from .. import internals
from ..quant.weight import PackedWeight

_HOST = ("cpu", "disk")


def _in_a_file(content: memoryview, dtype: torch.dtype, folder: Path) -> Tensor:
    """The file's space is freed with the tensor, however the process ends."""
    if sys.platform == "win32":
        # A mapped file cannot be removed there, but this kind goes with its last handle. The map
        # is a shared one, since a private one would take as much again from the paging file.
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(content)
            file.flush()
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)
    # Python's mmap would keep a descriptor for each weight, and a process may have only 1,024.
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as own:
        path = Path(own, "weight")
        path.write_bytes(content)
        return torch.from_file(str(path), False, content.nbytes // dtype.itemsize, dtype=dtype)


class Offload:
    def __init__(self, device_map: dict[str, Any], folder: Any = None) -> None:
        self._places = {
            name: str(place) if str(place) in _HOST else place for name, place in device_map.items()
        }
        # The folder for temporary files is often in memory.
        self._folder = Path(folder or Path(HF_HOME, "offload")).expanduser()
        self._spilled: set[str] = set()

    @staticmethod
    def is_asked(device_map: Any) -> bool:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        return "disk" in places or ("cpu" in places and len(places) > 1)

    def _place_of(self, name: str) -> Any:
        while name and name not in self._places:
            name = name.rpartition(".")[0]
        return self._places.get(name)

    def _mapped(self, data: Tensor) -> Tensor:
        self._folder.mkdir(parents=True, exist_ok=True)
        content = data.contiguous().view(-1).view(torch.uint8).numpy().data
        with torch.inference_mode(False):
            return _in_a_file(content, data.dtype, self._folder).view(data.shape).detach()

    def spill(self, name: str, parameter: Tensor) -> None:
        """Move a loaded parameter out of memory, if that is where it belongs."""
        if self._place_of(name) != "disk" or name in self._spilled or not parameter.numel():
            return
        if isinstance(parameter, PackedWeight):
            parameter.data = parameter.with_data(self._mapped(parameter.packed))
        else:
            parameter.data = self._mapped(parameter.detach())
        self._spilled.add(name)

    def dispatch(self, model: nn.Module) -> list[str]:
        """Put the loaded model in its places, and return notes."""
        for name, parameter in model.named_parameters():
            if self._place_of(name) is None:
                raise ValueError(f"device_map has no place for {name}. Add one for its module.")
            self.spill(name, parameter)
        places = {name: "cpu" if each == "disk" else each for name, each in self._places.items()}
        if set(places.values()) != {"cpu"}:
            dispatch_model(model, places, skip_keys=internals.unplaced_arguments(model))
        note = f"{len(self._spilled)} weights are mapped from the disk of {self._folder}"
        return [note] if self._spilled else []
