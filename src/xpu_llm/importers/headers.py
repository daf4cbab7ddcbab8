"""What a Hub checkpoint's safetensors files hold, from their headers alone."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_session, hf_hub_url, is_offline_mode
from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT, SAFETENSORS_MAX_HEADER_LENGTH
from huggingface_hub.utils import build_hf_headers
from torch import Tensor

from ..checkpoints.repository import Repository
from ..errors import CheckpointError

_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
# Enough for most headers, which then take one request.
_FIRST_BYTES = 1 << 16


class _Outlines(Repository):
    """Finds the same files, and reads the headers of those that it would download."""

    outlines: dict[Path, dict[str, Tensor]]

    def _start(self, file: str, size: int) -> bytes | None:
        where = {key: self.hub.get(key) or None for key in ("subfolder", "revision")}
        headers = build_hf_headers(token=self.hub.get("token")) | {"Range": f"bytes=0-{size - 1}"}
        url, data = hf_hub_url(self.name, file, **where), bytearray()
        options: Any = {"timeout": HF_HUB_DOWNLOAD_TIMEOUT, "follow_redirects": True}
        with get_session().stream("GET", url, headers=headers, **options) as response:
            if response.status_code == 404:
                return None
            # A mirror may ignore the range, and send the whole file.
            for chunk in response.raise_for_status().iter_bytes():
                data += chunk
                if len(data) >= size:
                    break
        return bytes(data)

    def find(self, file: str) -> Path | None:
        if not file.endswith(".safetensors"):
            return super().find(file)
        if (data := self._start(file, _FIRST_BYTES)) is None:
            return None
        end = 8 + min(int.from_bytes(data[:8], "little"), SAFETENSORS_MAX_HEADER_LENGTH)
        header = json.loads((data if len(data) >= end else self._start(file, end) or b"")[8:end])
        header.pop("__metadata__", None)
        # Where it would be, so that the config is found beside it.
        path = (super().find("config.json") or self.config.file).with_name(file)
        self.outlines[path] = {
            name: torch.empty(each["shape"], dtype=_DTYPES[each["dtype"]], device="meta")
            for name, each in header.items()
        }
        return path


def outlines(
    repository: Repository, stems: list[str], variant: str | None
) -> dict[Path, dict[str, Tensor]] | None:
    """Each file's tensors, on the meta device. None if there is nothing to download."""
    if repository.place.is_dir() or repository.hub.get("local_files_only") or is_offline_mode():
        return None
    if not repository.hub.get("force_download"):
        cached = copy.copy(repository)
        cached.hub = repository.hub | {"local_files_only": True}
        with suppress(CheckpointError):
            cached.foreign_weights(stems, variant)
            return None
    remote = _Outlines.__new__(_Outlines)
    vars(remote).update(vars(repository), outlines={})
    try:
        return {path: remote.outlines[path] for path in remote.foreign_weights(stems, variant)}
    except CheckpointError:
        raise
    except Exception:
        # The download can retry, and tells better what is wrong. All is checked again after it.
        return None
