"""Serves a `device_map`, above all one that names "disk", or "cpu" beside a GPU.

Transformers would read such weights from the checkpoint for each call, as floats. We load them like
the others instead, and then move them: to mapped files, which the system pages in and out, and
under accelerate's hooks if a GPU runs them. Experts that have an entry of their own run on the CPU.
"""

import mmap
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model
from huggingface_hub.constants import HF_HOME
from torch import Tensor, nn

from .. import internals
from ..mixins import extend
from ..quant.host_experts import HostExperts, routed_experts
from ..quant.mixtures import stacks_of
from ..quant.weight import PackedWeight

_HOST = ("cpu", "disk")


def place_of(device_map: Mapping[str, Any], name: str) -> Any:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name)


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


@contextmanager
def _hidden(model: nn.Module, paths: Collection[str]) -> Iterator[None]:
    """Accelerate would move these modules along with their layers."""
    modules = {path: model.get_submodule(path) for path in paths}
    try:
        for path in modules:
            model.set_submodule(path, nn.Identity())
        yield
    finally:
        for path, module in modules.items():
            model.set_submodule(path, module)


def _named(place: Any) -> Any:
    if isinstance(place, int) and torch.xpu.device_count():
        return f"xpu:{place}"
    return str(place) if str(place) in _HOST else place


class Placement:
    def __init__(
        self, model: nn.Module, device_map: dict[str, Any], streamed: Collection[str], folder: Any
    ) -> None:
        """Changes `device_map` to where Transformers is to put the tensors that it reads.

        The floats of the `streamed` stacks of experts stay in their files.
        """
        self._followed, self._given = device_map, dict(device_map)
        self._places = places = {name: _named(place) for name, place in device_map.items()}
        has_gpu = any(place not in _HOST for place in places.values())
        experts = routed_experts(model) if has_gpu else ()
        self._hosted = [name for name in experts if places.get(name) in _HOST]
        self._rest = {name: place for name, place in places.items() if name not in self._hosted}
        others = list(self._rest.values())
        self._is_staged = "disk" in others or ("cpu" in others and has_gpu)
        """Whether all loads on the host, because accelerate will need a part there."""
        # The folder for temporary files is often in memory.
        self._folder = Path(folder or Path(HF_HOME, "offload")).expanduser()
        self._spilled: set[str] = set()
        on_host = dict.fromkeys([*self._hosted, *streamed], "cpu")
        # Transformers takes an entry for any name that it starts, such as that of a stack's bias.
        names = (name for name in model.state_dict() if name.startswith(tuple(on_host)))
        alike = {name: self.device_of(name) for name in names}
        self._follow({"": "cpu"} if self._is_staged else places | alike | on_host)

    def _follow(self, places: dict[str, Any]) -> None:
        self._followed.clear()
        self._followed.update(places)

    def device_of(self, name: str) -> torch.device:
        """While the model loads."""
        place = "cpu" if self._is_staged else place_of(self._places, name)
        return torch.device("cpu" if place in (None, "disk") else place)

    def end_loading(self) -> None:
        """Transformers goes on to dispatch a model whose map has several places."""
        if not self._is_staged:
            self._follow({"": next(iter(self._rest.values()))} if self._hosted else self._given)

    def _mapped(self, data: Tensor) -> Tensor:
        self._folder.mkdir(parents=True, exist_ok=True)
        content = data.contiguous().view(-1).view(torch.uint8).numpy().data
        with torch.inference_mode(False):
            return _in_a_file(content, data.dtype, self._folder).view(data.shape).detach()

    def spill(self, name: str, parameter: Tensor) -> None:
        """Move a loaded parameter out of memory, if that is where it belongs."""
        is_on_disk = place_of(self._places, name) == "disk"
        if not is_on_disk or name in self._spilled or not parameter.numel():
            return
        if isinstance(parameter, PackedWeight):
            parameter.data = parameter.with_data(self._mapped(parameter.packed))
        else:
            parameter.data = self._mapped(parameter.detach())
        self._spilled.add(name)

    def dispatch(self, model: nn.Module) -> list[str]:
        """Put the loaded model in its places, and return notes."""
        for name, module in model.named_modules():
            for stack in stacks_of(module):
                # One that was split off a streamed tensor has been read on the host with it.
                if getattr(module, stack).is_cpu:
                    module.to(self.device_of(f"{name}.{stack}"))
        if not self._is_staged and not self._hosted:
            return []
        for name, parameter in model.named_parameters():
            if place_of(self._places, name) is None:
                raise ValueError(f"device_map has no place for {name}. Add one for its module.")
            self.spill(name, parameter)
        for name in self._hosted:
            extend(model.get_submodule(name), HostExperts)
        places = {name: "cpu" if each == "disk" else each for name, each in self._rest.items()}
        if len(set(places.values())) > 1:
            with _hidden(model, self._hosted):
                dispatch_model(model, places, skip_keys=internals.unplaced_arguments(model))
        note = f"{len(self._spilled)} weights are mapped from the disk of {self._folder}"
        return [note] if self._spilled else []
