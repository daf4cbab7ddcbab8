"""A folder, or a repository on the Hub, whose headers are read without downloading the files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from ...checkpoints.repository import hub_advice
from .header import Disk


class Folder:
    def __init__(self, path: Path, depth: int = 2) -> None:
        self.path, self._depth = path, depth

    def sizes(self) -> dict[str, int]:
        """Of its files, by their names within it."""
        paths = (each for n in range(self._depth) for each in self.path.glob("*/" * n + "*"))
        files = filter(os.path.isfile, paths)
        return {each.relative_to(self.path).as_posix(): each.stat().st_size for each in files}

    def lacks(self, names: Sequence[str]) -> bool:
        """Whether `fetch` would download anything."""
        return False

    def fetch(self, names: Sequence[str]) -> Path:
        """The path of the first."""
        return self.path / names[0]


class Cached(Folder):
    """What has been downloaded from a repository. Each file is in a snapshot of its own time."""

    def __init__(self, name: str, hub: dict[str, Any]) -> None:
        cache = Path(hub.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        super().__init__(cache / "--".join(["models", *name.split("/")]))
        snapshots = sorted(self.path.glob("snapshots/*"), key=os.path.getmtime)
        if revision := hub.get("revision"):
            reference = self.path / "refs" / revision
            commit = reference.read_text(encoding="utf-8") if reference.is_file() else revision
            snapshots = [each for each in snapshots if each.name == commit]
        self._paths = {name: each / name for each in snapshots for name in Folder(each, 4).sizes()}

    def sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name, path in self._paths.items()}

    def fetch(self, names: Sequence[str]) -> Path:
        return self._paths[names[0]]


class Remote(Folder, Disk):
    def __init__(self, name: str, hub: dict[str, Any]) -> None:
        super().__init__(Path(name))
        self._name, self._hub = name, hub
        listing = HfApi().model_info(
            name,
            revision=hub.get("revision"),
            token=hub.get("token"),
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            files_metadata=True,
        )
        self._commit = listing.sha
        self._sizes = {each.rfilename: each.size or 0 for each in listing.siblings or ()}
        self._cached = Cached(name, hub | {"revision": listing.sha})

    def sizes(self) -> dict[str, int]:
        return self._sizes

    def size(self, path: Path) -> int | None:
        return self._sizes.get(path.relative_to(self.path).as_posix())

    def read(self, path: Path, start: int, count: int) -> bytes:
        url = hf_hub_url(self._name, path.relative_to(self.path).as_posix(), revision=self._commit)
        headers = build_hf_headers(token=self._hub.get("token"))
        headers |= {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        options: dict[str, Any] = {"timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT, "headers": headers}
        data = bytearray()
        try:
            with get_session().stream("GET", url, follow_redirects=True, **options) as response:
                hf_raise_for_status(response)
                # A mirror may ignore the range, and send the whole file.
                skipped = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else start
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= skipped + count:
                        break
        except httpx.TransportError as error:
            raise ConnectionError(f"Reading {url} failed ({error}). Try again.") from error
        return bytes(data[skipped : skipped + count])

    def lacks(self, names: Sequence[str]) -> bool:
        return bool(self._hub.get("force_download")) or not self._cached.sizes().keys() >= {*names}

    def fetch(self, names: Sequence[str]) -> Path:
        if not self.lacks(names):
            return self._cached.fetch(names)
        keys = self._hub.keys() & {"cache_dir", "force_download", "revision", "token"}
        options = {key: self._hub[key] for key in keys}
        paths = [hf_hub_download(self._name, name, **options) for name in names]
        return Path(paths[0])


def on_the_hub(name: str, hub: dict[str, Any]) -> Folder:
    """The repository, or what the cache has of it if the Hub cannot be reached."""
    why = "The Hub was not asked, because local_files_only is set."
    if not hub.get("local_files_only"):
        try:
            return Remote(name, hub)
        except RevisionNotFoundError:
            raise
        except (HfHubHTTPError, OfflineModeIsEnabled, httpx.TransportError) as error:
            why = hub_advice(error)
    if not (cached := Cached(name, hub)).sizes():
        raise FileNotFoundError(f"{name} is not a folder or in the cache. {why}")
    return cached
