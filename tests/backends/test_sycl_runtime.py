"""Which SYCL runtime and which launcher are used. scripts/check_packages.py tries a real wheel."""

import shutil
import sys
from pathlib import Path

import pytest

from support import needs_sycl, run_python
from xpu_llm.backends.sycl import runtime, sources
from xpu_llm.backends.sycl.launcher import Launcher, get_launcher
from xpu_llm.errors import BackendUnavailableError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it takes the compiler from CXX")


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """The runtime, and the launcher that a wheel has for it, on a machine without a compiler."""
    found = get_launcher().runtime
    name = f"sycl{found.major}-{run_python('-I', sources.__file__).strip()}.so"
    prebuilt = Path(shutil.copy(runtime.launcher_library(found), tmp_path / name))
    monkeypatch.setattr(runtime, "_PREBUILT", tmp_path)
    monkeypatch.setattr(sources, "SOURCES", shutil.copytree(sources.SOURCES, tmp_path / "csrc"))
    monkeypatch.setenv("XPU_LLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    return found, prebuilt


@needs_sycl
@linux_only
class TestAWheelsLauncher:
    def test_it_needs_no_compiler_and_no_cache(self, wheel, tmp_path):
        found, prebuilt = wheel
        assert runtime.launcher_library(found) == prebuilt
        assert Launcher(found, prebuilt).ops == get_launcher().ops
        assert not (tmp_path / "cache").exists()

    @pytest.mark.parametrize("file", ["ops.h", "sycl/arguments.h", "sycl/launcher/exports.cpp"])
    def test_it_is_not_used_once_a_source_differs(self, wheel, file):
        with (sources.SOURCES / file).open("a") as source:
            source.write("\n")
        with pytest.raises(BackendUnavailableError, match="no-such-compiler was not found"):
            runtime.launcher_library(wheel[0])

    def test_it_is_not_used_for_a_later_major(self, wheel, tmp_path):
        (later := tmp_path / "libsycl.so.10").touch()
        with pytest.raises(BackendUnavailableError, match=r"no launcher for libsycl\.so\.10"):
            runtime.launcher_library(runtime.Runtime(wheel[0].root, later))

    def test_one_that_does_not_load_is_compiled_again(self, wheel, tmp_path, monkeypatch):
        found, prebuilt = wheel
        whole = prebuilt.rename(tmp_path / "whole")
        prebuilt.write_bytes(b"damaged")
        with pytest.raises(BackendUnavailableError, match=r"does not load .*no-such-compiler"):
            runtime.launcher_library(found)
        monkeypatch.setattr(runtime, "compile_library", lambda *given: shutil.copy(whole, given[2]))
        assert runtime.launcher_library(found).parent == tmp_path / "cache"


@needs_sycl
def test_a_loaded_runtime_is_not_loaded_again_from_another_folder(tmp_path):
    found = get_launcher().runtime
    (other := tmp_path / found.library.name).write_bytes(b"this would not load")
    runtime.load_runtime(runtime.Runtime(tmp_path, other))
    assert {path.parent for path in runtime._loaded_libraries()} == {found.library.resolve().parent}


@pytest.fixture
def windows_runtime(tmp_path, monkeypatch):
    """The files of the Windows wheel of intel-sycl-rt 2025.1.1 that could be taken for libsycl."""
    root = tmp_path / "Library"
    (root / "bin").mkdir(parents=True)
    for name in ("sycl8-preview", "sycl8-previewd", "sycl8", "sycl8d", "sycl-jit"):
        (root / f"bin/{name}.dll").touch()
    monkeypatch.setenv("XPU_LLM_SYCL_ROOT", str(root))
    monkeypatch.setattr(runtime, "_loaded_libraries", list)
    return root


def test_windows_takes_the_launcher_of_its_dll(windows_runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "_PREBUILT", tmp_path)
    for major in (8, 9):
        (tmp_path / f"sycl{major}-{sources.sources_digest()}.dll").touch()
    found = runtime.find_runtime()
    assert found.library == windows_runtime / "bin/sycl8.dll"
    assert runtime.prebuilt_launcher(found).name.startswith("sycl8-")


def test_a_runtime_of_another_major_than_pytorchs_is_refused(windows_runtime, monkeypatch):
    monkeypatch.setattr(runtime, "_loaded_libraries", lambda: [Path("SYCL9.dll")])
    with pytest.raises(BackendUnavailableError, match=r"loaded SYCL9\.dll, but .* has sycl8\.dll"):
        runtime.find_runtime()


def test_a_runtime_that_does_not_load_is_named(windows_runtime):
    with pytest.raises(BackendUnavailableError, match=r"sycl8\.dll does not load.*Reinstall"):
        runtime.load_runtime(runtime.find_runtime())


def test_msvc_gets_both_folders_of_headers_and_the_import_library(windows_runtime, tmp_path):
    command = runtime.build_command(runtime.find_runtime(), Path("a.cpp"), Path("a.dll"), msvc=True)
    assert command[0] == "cl" and command[-2:] == ["/link", str(windows_runtime / "lib/sycl.lib")]
    assert {f"/I{windows_runtime / 'include'}", f"/I{tmp_path / 'include'}"} <= set(command)
