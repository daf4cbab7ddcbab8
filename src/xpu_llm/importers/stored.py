"""The tensors in a checkpoint's safetensors files, each handed out once and checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..checkpoints.contradictions import EITHER_REMEDY
from ..checkpoints.files import REMEDY, tensors_in
from ..checkpoints.mapped import MappedFiles
from ..errors import CheckpointError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class StoredTensors:
    def __init__(self, place: Path, paths: list[Path]) -> None:
        self.place, self.paths = place, paths
        self.left: dict[str, Tensor] = {}
        """Those that nothing has taken yet."""
        self._files: dict[str, Path] = {}
        self.mapped = MappedFiles(paths)
        for path in paths:
            for name, tensor in tensors_in(path).items():
                if name in self._files:
                    raise self.damaged(name, f"is also in {path}")
                self._files[name], self.left[name] = path, tensor

    def file_of(self, name: str) -> Path:
        return self._files.get(name, self.place)

    def damaged(self, name: str, problem: str, remedy: str = REMEDY) -> CheckpointError:
        return CheckpointError(f"{name} in {self.file_of(name)} {problem}. {remedy}")

    def unsupported(self, name: str, problem: str) -> ValueError:
        return ValueError(
            f"{name} in {self.file_of(name)} {problem}, which xpu_llm cannot import. Use the "
            "model's float checkpoint with load_in_low_bit."
        )


@dataclass
class Layer:
    """The stored tensors of one quantized module. A part is what follows the module's name."""

    stored: StoredTensors
    name: str
    """In the checkpoint."""
    name_in_model: str
    module: nn.Module
    marker: str
    """The part that shows it to be quantized."""
    _taken: list[Tensor] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        first, second = self.module.get_parameter("weight").shape
        return (second, first) if isinstance(self.module, Conv1D) else (first, second)

    def peek(self, part: str) -> Tensor | None:
        return self.stored.left.get(f"{self.name}.{part}")

    def take(self, part: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """The part, in the first of the `shapes` that it may have."""
        tensor = self.stored.left.pop(f"{self.name}.{part}", None)
        if tensor is None:
            raise CheckpointError(f"{self.stored.place} lacks {self.name}.{part}. {REMEDY}")
        if tensor.dtype not in dtypes or tuple(tensor.shape) not in map(tuple, shapes):
            raise self.stored.damaged(
                f"{self.name}.{part}",
                f"is {tensor.dtype} {list(tensor.shape)}, but the configuration makes it "
                f"{' or '.join(map(str, dtypes))} {list(shapes[0])}",
                EITHER_REMEDY,
            )
        self._taken.append(tensor)
        return tensor.view(tuple(shapes[0]))

    def release(self) -> None:
        """Give back the file's pages, which count as the process's memory."""
        for tensor in self._taken:
            self.stored.mapped.release(tensor)

    def damaged(self, part: str, problem: str) -> CheckpointError:
        return self.stored.damaged(f"{self.name}.{part}", problem)

    def unsupported(self, problem: str) -> ValueError:
        return self.stored.unsupported(f"{self.name}.{self.marker}", problem)
