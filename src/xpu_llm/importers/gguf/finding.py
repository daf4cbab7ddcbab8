"""From what a user calls a model to its GGUF files. docs/gguf.md lists the kinds of name."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from ...checkpoints.repository import local
from . import check, ollama
from .header import Header, read_header
from .places import Cached, Folder, Remote, on_the_hub
from .tags import choices_in, choose_model, choose_projector
from .tokenizer import Vocabulary

_HOST = re.compile(r"^(?:https://)?(?:hf\.co|huggingface\.co)/", re.IGNORECASE)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# One letter before the colon is a drive of Windows.
_TAGGED = re.compile(r"(?![A-Za-z]:[^:]*$)(.+):([^:\\]+)")
_OTHER_WEIGHTS = re.compile(r"[^/]*\.safetensors|(pytorch|adapter)_model[^/]*\.bin")


@dataclass(frozen=True)
class Files:
    """A file, or the parts of one."""

    place: Folder
    names: tuple[str, ...]

    @classmethod
    def at(cls, path: Path) -> "Files":
        return cls(Folder(path.parent), (path.name,))

    def header(self) -> Header:
        if isinstance(self.place, Remote) and self.place.lacks(self.names):
            return read_header(self.place.path / self.names[0], self.place)
        return read_header(self.fetch())

    def fetch(self) -> Path:
        return self.place.fetch(self.names)


@dataclass(frozen=True)
class Found:
    model: Files
    projector: Files | None = None
    pulled: ollama.Pulled | None = None
    """What Ollama keeps beside the files."""

    def with_projector(self, mmproj: bool | str | os.PathLike[str] | None) -> "Found":
        if mmproj is None or mmproj is False:
            return replace(self, projector=None)
        place, name = self.model.place, self.model.names[0]
        if mmproj is not True and Path(local(mmproj)).is_file():
            return replace(self, projector=Files.at(Path(local(mmproj))))
        choices = choices_in(place.sizes())
        if mmproj is not True:
            if named := [each for each in choices if each.is_called(os.fspath(mmproj))]:
                return replace(self, projector=Files(place, named[0].files))
            raise FileNotFoundError(f"There is no {mmproj}. Give mmproj a file's path, or True.")
        if self.projector is not None:
            return self
        # Ollama's own converter puts the tower into the model's file.
        if any(each.startswith("v.") for each in self.model.header().tensors):
            return replace(self, projector=self.model)
        if (chosen := choose_projector(choices, name)) is None:
            raise FileNotFoundError(
                f"{place.path / name} has no mmproj file beside it. Give mmproj the projector's "
                "path, or leave it out to get the language model."
            )
        return replace(self, projector=Files(place, chosen.files))

    def _check(self, with_tokenizer: bool) -> None:
        header = self.model.header()
        try:
            check(header, self.projector.header() if self.projector else None)
            if with_tokenizer and not (vocabulary := Vocabulary(header)).is_absent:
                vocabulary.check()
        except ValueError as error:
            source = header.values.get("general.base_model.0.repo_url")
            origin = f" It was made from {source!s:.200}." if source else ""
            raise ValueError(f"{error}{origin} No weights were downloaded.") from error

    def fetch(self, with_tokenizer: bool) -> tuple[Path, Path | None]:
        """The paths of the model and the projector. What would not load is not downloaded."""
        if any(each and each.place.lacks(each.names) for each in (self.model, self.projector)):
            self._check(with_tokenizer)
        return self.model.fetch(), self.projector.fetch() if self.projector else None


def _within(place: Folder, name: str, tag: str, hub: dict[str, Any]) -> Found:
    sizes = place.sizes()
    if subfolder := hub.get("subfolder"):
        sizes = {n: size for n, size in sizes.items() if n.startswith(f"{subfolder.rstrip('/')}/")}
    is_repository = type(place) is not Folder
    if isinstance(place, Cached):
        name = f"The Hub was not reached, and the cache of {name}"
    tag = "" if tag.lower() == "latest" else tag
    return Found(Files(place, choose_model(choices_in(sizes), name, tag, is_repository).files))


def _from_ollama(manifest: Path, name: str) -> Found:
    own = ollama.pulled(manifest, name)
    projector = Files.at(own.projector) if own.projector else None
    return Found(Files.at(own.model), projector, own)


def _split_tag(name: str) -> tuple[str, str]:
    tagged = None if Path(name).exists() else _TAGGED.fullmatch(name)
    return (tagged[1], tagged[2]) if tagged and not tagged[2].startswith("/") else (name, "")


def find(name: str, hub: dict[str, Any], file: str | None = None) -> Found:
    """`hub` has the arguments for downloading, and `file` is Transformers' `gguf_file`."""
    base, tag = _split_tag(name)
    if Path(name).is_file():
        return Found(Files.at(Path(name)))
    if file is not None and (path := Path(base, hub.get("subfolder") or "", file)).is_file():
        return Found(Files.at(path))
    if Path(base).is_dir():
        return _within(Folder(Path(base)), base, file or tag, hub)
    manifests, pulled = ollama.manifests(), ollama.short_name(base.removeprefix("https://"), tag)
    if pulled in manifests and not (file or hub.get("revision") or hub.get("force_download")):
        return _from_ollama(manifests[pulled], pulled)
    repository = _HOST.sub("", base)
    is_file = name == repository and not file and name.lower().endswith(".gguf")
    if _REPOSITORY.fullmatch(repository) and not is_file:
        return _within(on_the_hub(repository, hub), repository, file or tag, hub)
    if re.fullmatch(r"\w[\w.-]*", base) and not is_file:
        raise FileNotFoundError(
            f"{name} is not a file, nor one of Ollama's models on this machine "
            f"({', '.join(manifests) or 'there are none'}). Run `ollama pull {name}`, or set "
            "OLLAMA_MODELS to its folder. A name on the Hub is like org/repo:Q4_K_M."
        )
    raise FileNotFoundError(
        f"{name} is not a file or a folder. Give a path, or a name such as org/repo:Q4_K_M."
    )


def _has_only_gguf(place: Folder, subfolder: str | None) -> bool:
    """GGUF repositories often keep a config.json, and some others add a GGUF file."""
    start = f"{subfolder.rstrip('/')}/" if subfolder else ""
    sizes = {
        n.removeprefix(start): size for n, size in place.sizes().items() if n.startswith(start)
    }
    has_others = any(map(_OTHER_WEIGHTS.fullmatch, sizes))
    return not has_others and any(each.is_model for each in choices_in(sizes))


def _starts_as_gguf(path: str) -> bool:
    with Path(path).open("rb") as file:
        return file.read(4) == b"GGUF"


def find_if_gguf(name: str, hub: dict[str, Any], file: str | None = None) -> Found | None:
    """As `find`, but None for a name that may be a checkpoint of Transformers."""
    is_named_so = name.lower().endswith(".gguf")
    if file is not None:
        is_gguf = True
    elif Path(name).is_dir():
        is_usual = any(Path(name, hub.get("subfolder") or "").glob("*.safetensors"))
        is_gguf = not is_usual and _has_only_gguf(Folder(Path(name)), hub.get("subfolder"))
    elif Path(name).is_file():
        is_gguf = is_named_so or _starts_as_gguf(name)
    else:
        is_gguf = bool(is_named_so or _split_tag(name)[1] or _HOST.match(name))
        if not is_gguf and _REPOSITORY.fullmatch(name):
            return _if_only_gguf(name, hub)
    return find(name, hub, file) if is_gguf else None


def _if_only_gguf(name: str, hub: dict[str, Any]) -> Found | None:
    try:
        # A checkpoint that has been loaded before costs no request.
        config = try_to_load_from_cache(name, "config.json", hub.get("cache_dir"))
        if isinstance(config, str) and "gguf" not in name.lower():
            return None
        place = on_the_hub(name, hub)
    except (OSError, ValueError):
        return None
    return _within(place, name, "", hub) if _has_only_gguf(place, hub.get("subfolder")) else None
