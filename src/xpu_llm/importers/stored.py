"""The tensors in a checkpoint's safetensors files, each checked as it is handed out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from ..checkpoints.contradictions import EITHER_REMEDY
from ..checkpoints.files import REMEDY
from ..checkpoints.mapped import MappedFiles
from ..errors import CheckpointError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class StoredTensors:
    """Before a download they are on the meta device, as the files' headers describe them."""

    def __init__(self, place: Path, files: Mapping[Path, Mapping[str, Tensor]]) -> None:
        self.place, self.paths = place, list(files)
        self.tensors: dict[str, Tensor] = {}
        self._files: dict[str, Path] = {}
        for path, tensors in files.items():
            for name, tensor in tensors.items():
                if name in self._files:
                    raise self.damaged(name, f"is also in {path}")
                self._files[name], self.tensors[name] = path, tensor
        self.left = set(self.tensors)
        """Those that nothing has taken yet."""
        self.mapped = MappedFiles(self.paths)
        self._one_of_each = [
            max(each.values(), key=Tensor.numel) for each in files.values() if each
        ]

    def release(self) -> None:
        """Also the pages that tensors share, and those that the system has read ahead."""
        for tensor in self._one_of_each:
            self.mapped.release_file(tensor)

    def file_of(self, name: str) -> Path:
        return self._files.get(name, self.place)

    def lacking(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.place} lacks {name}. {REMEDY}")

    def damaged(self, name: str, problem: str, remedy: str = REMEDY) -> CheckpointError:
        return CheckpointError(f"{name} in {self.file_of(name)} {problem}. {remedy}")

    def misshapen(self, name: str, wanted: str) -> CheckpointError:
        tensor = self.tensors[name]
        problem = f"is {tensor.dtype} {list(tensor.shape)}, but the configuration makes it {wanted}"
        return self.damaged(name, problem, EITHER_REMEDY)

    def unsupported(self, name: str, problem: str) -> ValueError:
        return ValueError(
            f"{name} in {self.file_of(name)} {problem}, which xpu_llm cannot import. Use the "
            "model's float checkpoint with load_in_low_bit."
        )


def suffixes(part: str) -> list[str]:
    """What may follow the name of a parameter, such as `down_proj`, that is no module's weight."""
    return [part.removeprefix("weight"), f"_{part}"][not part.startswith("weight") :]


@dataclass
class Layer:
    """The stored tensors of one quantized matrix. A part is what follows its module's name."""

    stored: StoredTensors
    name: str
    """In the checkpoint."""
    name_in_model: str
    marker: str
    """The part that shows it to be quantized."""
    shape: tuple[int, int]
    """Outputs and inputs."""
    kind: type = nn.Linear
    """The module's class, as the writer saw it."""
    is_parameter: bool = False
    """Whether `name` is that of the weight itself."""
    expert: tuple[int, int] | None = None
    """Its index and their number, if each part holds all the experts."""
    is_turned: bool = False
    """Whether those parts have inputs before outputs."""
    _taken: list[Tensor] = field(default_factory=list)

    def key(self, part: str) -> str:
        if not self.is_parameter:
            return f"{self.name}.{part}"
        keys = [self.name + each for each in suffixes(part)]
        return next((key for key in keys if key in self.stored.tensors), keys[0])

    def peek(self, part: str) -> Tensor | None:
        key = self.key(part)
        tensor = self.stored.tensors.get(key)
        if tensor is None or self.expert is None:
            return tensor
        if tensor.numel() == 1:
            return tensor.view(())
        index, count = self.expert
        if len(tensor) != count:
            raise self.stored.misshapen(key, f"a stack of {count}")
        return tensor[index].T if self.is_turned and tensor.ndim == 3 else tensor[index]

    def take(self, part: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """The part, in the first of the `shapes` that it may have. Without any, it is flat."""
        key = self.key(part)
        if (tensor := self.peek(part)) is None:
            raise self.stored.lacking(key)
        shapes = shapes or ((tensor.numel(),),)
        if tensor.dtype not in dtypes or tuple(tensor.shape) not in map(tuple, shapes):
            wanted = f"{' or '.join(map(str, dtypes))} {list(shapes[0])}"
            raise self.stored.misshapen(key, wanted + " for each expert" * bool(self.expert))
        self.stored.left.discard(key)
        self._taken.append(tensor.T if self.is_turned and tensor.ndim == 2 else tensor)
        return tensor if tensor.shape == tuple(shapes[0]) else tensor.view(tuple(shapes[0]))

    def release(self) -> None:
        """Give back the file's pages, which count as the process's memory."""
        for tensor in self._taken:
            self.stored.mapped.release(tensor)

    def damaged(self, part: str, problem: str) -> CheckpointError:
        return self.stored.damaged(self.key(part), problem)

    def unsupported(self, problem: str) -> ValueError:
        return self.stored.unsupported(self.key(self.marker), problem)
