"""How our loaders speak to the quantizer, past Transformers' `from_pretrained`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..parallel import Ranks
from ..quant.calibration import Statistics
from ..quant.packed_data import PackedData
from ..quant.unstacked import Unstacked


@dataclass(frozen=True)
class Request:
    """What a quantization config cannot carry to the quantizer."""

    overrides: dict[str, Any] = field(default_factory=dict)
    """Options that replace saved ones: Transformers ignores the caller's config for those."""
    statistics: Statistics = field(default_factory=Statistics)
    imported: dict[str, PackedData] = field(default_factory=dict)
    """Weights whose data is in the state dict already packed."""
    unstacked: dict[str, Unstacked] = field(default_factory=dict)
    """Floats for which the state dict has only a placeholder."""
    has_own_names: bool = False
    """Whether the state dict's names and layouts are the model's, and not a checkpoint's."""
    files: Sequence[Path] = ()
    """Those that the state dict's tensors are mapped from."""
    stored: dict[str, Any] = field(default_factory=dict)
    """As `Imported.stored`, for an MTP head. Opening the files again would raise the peak."""
    offload_folder: Any = None
    ranks: Ranks | None = None


_request: ContextVar[Request | None] = ContextVar("request", default=None)


@contextmanager
def requesting(request: Request) -> Iterator[None]:
    token = _request.set(request)
    try:
        yield
    finally:
        _request.reset(token)


def current_request() -> Request | None:
    """None unless one of our loaders is the caller."""
    return _request.get()
