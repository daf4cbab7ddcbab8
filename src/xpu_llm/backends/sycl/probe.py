"""Compiles kernels in a child process, where a compiler that crashes or exits does no harm."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .launcher import Launcher

ENDS_THE_COMPILER = "ends the driver's compiler"
_CHILD = Path(__file__).with_name("probe_child.py")
_SECONDS_A_KERNEL = 120
# SIGHUP, SIGINT, SIGKILL, SIGTERM and Windows' Ctrl-C come from outside, and not from a kernel.
_STOPPED = (-1, -2, -9, -15, 0xC000013A)


class ProbeUnavailableError(RuntimeError):
    """The child did not get as far as a kernel."""


@dataclass(frozen=True)
class Failure:
    text: str
    """The rest of a sentence that starts with the kernel's name."""
    is_lasting: bool


class Probe:
    def __init__(
        self, launcher: Launcher, device: Mapping[str, Any], python: Sequence[str] | None = None
    ) -> None:
        """`device` has some of the texts that `Launcher.describe` gives."""
        runtime = launcher.runtime
        self._job = {
            "libraries": [str(runtime.library), str(launcher.path)],
            "dll_folder": str(runtime.root / "bin"),
            "device": dict(device),
        }
        self._python = python

    def failures(self, modules: Mapping[str, bytes]) -> dict[str, Failure]:
        """One child takes all the modules. Only if it ends early does another take the rest."""
        # A frozen program's executable is that program.
        if getattr(sys, "frozen", False) or not sys.executable:
            raise ProbeUnavailableError("This program has no Python to start.")
        found: dict[str, Failure | None] = {}
        try:
            with tempfile.TemporaryDirectory() as scratch:
                for name, spirv in modules.items():
                    Path(scratch, f"{name}.spv").write_bytes(spirv)
                while left := [name for name in modules if name not in found]:
                    found |= self._run(Path(scratch), left)
        except OSError as error:
            raise ProbeUnavailableError(str(error)) from error
        return {name: failure for name, failure in found.items() if failure}

    def _run(self, folder: Path, names: list[str]) -> dict[str, Failure | None]:
        (folder / "job.json").write_text(json.dumps(self._job | {"kernels": names}), "utf-8")
        try:
            done = subprocess.run(
                [*(self._python or [sys.executable]), "-I", "-S", _CHILD, folder],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_SECONDS_A_KERNEL * len(names),
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                check=False,
            )
            status = done.returncode
            words = f"status {status}: {_last_line(done.stdout)}".removesuffix(": ")
            ending = Failure(f"{ENDS_THE_COMPILER} ({words}).", status not in _STOPPED)
        except subprocess.TimeoutExpired:
            words, ending = "it hung", Failure("hangs the driver's compiler.", False)

        found: dict[str, Failure | None] = {}
        for name in names:
            if (ended := folder / f"{name}.ended").exists():
                # A lack of memory, say, may pass.
                refusal = Failure(
                    f"does not compile ({_last_line(ended.read_bytes()[1:])}).", False
                )
                found[name] = refusal if ended.stat().st_size else None
            elif (folder / f"{name}.started").exists():
                found[name] = ending
        if not found:
            raise ProbeUnavailableError(words)
        return found


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2][:300].strip()
