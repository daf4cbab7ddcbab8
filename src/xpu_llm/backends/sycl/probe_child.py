"""The program that probe.py starts. It imports neither PyTorch nor any of this package."""

import ctypes
import json
import os
import sys
from ctypes import c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any

_MOST_DEVICES = 256


def _open(launcher: Any, wanted: dict[str, str]) -> c_void_p:
    """Any device that is described as the parent's is: it has the same compiler and target."""
    queue, device = c_void_p(), c_void_p()
    for index in range(_MOST_DEVICES):
        if launcher.xpu_llm_queue_at(index, ctypes.byref(queue)):
            continue
        if not queue:
            break
        launcher.xpu_llm_describe(queue)
        lines = launcher.xpu_llm_message().decode(errors="replace").splitlines()
        facts = {key: value.strip() for key, _, value in (line.partition("=") for line in lines)}
        is_alike = wanted.items() <= facts.items()
        if is_alike and not launcher.xpu_llm_open(queue, ctypes.byref(device)):
            return device
    sys.exit("SYCL does not find the device there.")


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_bytes())
    if sys.platform == "win32":
        # A crash must not wait for somebody to close a dialog.
        ctypes.windll.kernel32.SetErrorMode(0x0003)
        os.add_dll_directory(job["dll_folder"])
    launcher = [ctypes.CDLL(each) for each in job["libraries"]][-1]
    launcher.xpu_llm_message.restype = c_char_p
    launcher.xpu_llm_load.argtypes = c_void_p, c_char_p, c_char_p, c_size_t
    device = _open(launcher, job["device"])
    for name in job["kernels"]:
        spirv = (folder / f"{name}.spv").read_bytes()
        # Files, since a compiler writes what it likes to this process's output.
        (folder / f"{name}.started").touch()
        failed = launcher.xpu_llm_load(device, name.encode(), spirv, len(spirv))
        (folder / f"{name}.ended").write_bytes(b"!" + launcher.xpu_llm_message() if failed else b"")
    # The runtime's own clean-up has nothing to save.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
