"""Intel's Level Zero driver in its simulation mode, where it compiles and encodes but runs nothing.

It comes from Debian unstable, through this machine's apt mirror, and is only unpacked.
"""

import getpass
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent / ".cache/xe_driver"
LIBRARIES = ROOT / "tree/usr/lib/x86_64-linux-gnu"
# Slices, cores in a slice, and vector engines in a core.
CARDS = {
    "dg2": "8x4x16",  # Arc A770
    "mtl": "2x4x16",  # Meteor Lake
    "lnl": "2x4x8",  # Lunar Lake
    "bmg": "5x4x8",  # Arc B580
    "ptl": "2x6x8",  # Panther Lake
    "pvc": "4x16x8",  # Data Center Max, one stack
}
# Any other kernel is for all cards.
ONLY_FOR = {"xmx8_*": {"dg2"}, "xmx16_*": {"lnl", "bmg", "ptl", "pvc"}}

_PACKAGES = ("libze1", "libze-intel-gpu1", "libigc2", "libigdfcl2")
_VERSIONS = ROOT / "versions"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# The driver needs the C library that it was built with.
_PYTHON = [f"{LIBRARIES}/ld-linux-x86-64.so.2", "--library-path", str(LIBRARIES), sys.executable]


def is_for(card, kernel):
    return all(card in cards for pattern, cards in ONLY_FOR.items() if fnmatchcase(kernel, pattern))


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _download(work):
    mirrors = _output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        sys.exit("apt knows no Debian mirror. Run `apt-get update` on a Debian machine.")
    for folder in ("lists", "archives"):
        (work / folder / "partial").mkdir(parents=True)
    (work / "sid.list").write_text(f"deb [signed-by={_KEYRING}] {mirrors[0]} sid main\n")
    # As if nothing were installed, so that every dependency comes too.
    (work / "status").touch()
    settings = {
        "Dir::State": work,
        "Dir::State::status": work / "status",
        "Dir::Cache": work,
        "Dir::Etc::SourceList": work / "sid.list",
        "Dir::Etc::SourceParts": "-",
        "APT::Sandbox::User": getpass.getuser(),
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _output(*apt, "update")
    _output(*apt, "install", "--download-only", "--no-install-recommends", *_PACKAGES)
    return sorted(work.glob("archives/*.deb"))


def install():
    """Returns the versions. Delete `ROOT` to get newer ones, and to empty the caches with them."""
    if not _VERSIONS.exists():
        shutil.rmtree(ROOT, ignore_errors=True)
        ROOT.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as work:
            versions = []
            for package in _download(Path(work)):
                _output("dpkg-deb", "--extract", package, ROOT / "tree")
                versions.append(_output("dpkg-deb", "--show", package).split())
        # The driver stays a dependency, where the loader finds all the other functions.
        shim = "-shared", "-fPIC", HERE / "xe_resident.c", "-o", LIBRARIES / "resident.so"
        _output("cc", *shim, "-Wl,--no-as-needed", LIBRARIES / "libze_intel_gpu.so.1")
        _VERSIONS.write_text(", ".join(" ".join(each) for each in versions if each[0] in _PACKAGES))
    return _VERSIONS.read_text()


def environment(card):
    """A process must have this before it first asks SYCL for a device."""
    (binaries := ROOT / "binaries").mkdir(exist_ok=True)
    return {
        "ONEAPI_DEVICE_SELECTOR": "level_zero:*",
        "ZE_ENABLE_ALT_DRIVERS": str(LIBRARIES / "resident.so"),
        "NEOReadDebugKeys": "1",
        "ProductFamilyOverride": card,
        "HardwareInfoOverride": CARDS[card],
        # Encode each command, and send it nowhere. The global bindless heap aborts in that mode.
        "SetCommandStreamReceiver": "5",
        "UseAubStream": "0",
        "UseExternalAllocatorForSshAndDsh": "0",
        "NEO_CACHE_PERSISTENT": "1",
        "NEO_CACHE_DIR": str(binaries),
    }


def restart_for_the_driver():
    """Start this script again, in a Python that can load the driver. Call it before any work."""
    install()
    if os.environ.get("XE_DRIVER_LOADER") != _PYTHON[0]:
        os.environ["XE_DRIVER_LOADER"] = _PYTHON[0]
        os.execv(_PYTHON[0], [*_PYTHON, *sys.argv])


def dumping_to(folder):
    """More of the environment. It turns the driver's cache off, so each build leaves its code."""
    dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    return dump | {"IGC_ShaderDumpRegexFilter": r".*\.asm"}


def take_dumps(folder):
    """Each kernel's assembly. After a spill the compiler tries again, and keeps its last try."""
    found = {}
    for path in sorted(Path(folder).glob("*.asm")):
        text = path.read_text()
        path.unlink()
        if name := re.match(r"//\.kernel _ZTS\d+(\w+)", text):
            found[name[1]] = text
    return found


def assemblies(card, names):
    """The card's code for the SPIR-V as shipped. It is kept until that, or the driver, changes."""
    from xpu_llm.backends.sycl.kernels import spirv_of
    from xpu_llm.backends.sycl.launcher import get_launcher
    from xpu_llm.backends.sycl.probe import Probe

    # The SYCL runtime chooses the compiler's options.
    versions = f"{install()} {get_launcher().runtime}".encode()
    (folder := ROOT / "assembly").mkdir(exist_ok=True)
    digests = {name: hashlib.sha256(versions + spirv_of(name)).hexdigest()[:16] for name in names}
    files = {name: folder / f"{name}.{card}.{digest}.asm" for name, digest in digests.items()}
    new = {name: spirv_of(name) for name, file in files.items() if not file.exists()}
    with tempfile.TemporaryDirectory(dir=ROOT) as dumps:
        settings = environment(card) | dumping_to(dumps)
        python = ["env", *(f"{name}={value}" for name, value in settings.items()), *_PYTHON]
        for name, failure in Probe(get_launcher(), {}, python).failures(new).items():
            sys.exit(f"On {card}, {name} {failure.text}")
        for name, text in take_dumps(dumps).items():
            Path(dumps, name).write_text(text)
            Path(dumps, name).replace(files[name])
    return {name: file.read_text() for name, file in files.items()}
