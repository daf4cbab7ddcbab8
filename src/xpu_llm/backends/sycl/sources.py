"""The launcher's C++ sources. The build runs this file alone, to name the launchers it makes."""

import hashlib
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# A wheel has the sources beside this file, and a checkout at its root.
SOURCES = _HERE / "csrc" if (_HERE / "csrc").is_dir() else _HERE.parents[3] / "csrc"
ENTRY = SOURCES / "sycl/launcher/exports.cpp"
_PATTERNS = ("*.h", "sycl/*.h", "sycl/launcher/*.h", "sycl/launcher/*.cpp")


def sources_digest() -> str:
    digest = hashlib.sha256()
    for pattern in _PATTERNS:
        for path in sorted(SOURCES.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    print(sources_digest())
