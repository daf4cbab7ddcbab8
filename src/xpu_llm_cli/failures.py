"""Whatever stops a command becomes one line and a status."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_TRACEBACK = "XPU_LLM_TRACEBACK"
_FAILED, _BAD_INPUT = 1, 2
# What a shell reports for a command that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _CLOSED_PIPE = 130, 141
# PyTorch's CPU allocator and memory maps raise no class of their own.
_NO_MEMORY = re.compile(r"out of memory|(can't|cannot) allocate memory|bad_alloc", re.IGNORECASE)


def _stop(status: int, message: str) -> NoReturn:
    print("xpu-llm:", *message.split(), file=sys.stderr)
    sys.exit(status)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _described(error: Exception) -> tuple[int, str]:
    if any(isinstance(e, MemoryError) or _NO_MEMORY.search(str(e)) for e in _causes(error)):
        return _FAILED, (
            "There is not enough memory. `xpu-llm fit MODEL` shows which formats and context "
            "lengths fit."
        )
    if isinstance(error, ValueError):
        return _BAD_INPUT, str(error)
    if isinstance(error, OSError) and error.strerror:
        return _FAILED, f"{error.filename or 'Cannot read or write'}: {error.strerror}."
    if isinstance(error, OSError | ImportError) or type(error).__module__ == "xpu_llm.errors":
        return _FAILED, str(error)
    return _FAILED, f"{type(error).__name__}: {error} ({_TRACEBACK}=1 shows where.)"


@contextmanager
def one_line_failures() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            print(file=sys.stderr)
        _stop(_INTERRUPTED, "Interrupted.")
    except BrokenPipeError:
        # The reader has what it wanted. Python would flush into the pipe again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_CLOSED_PIPE)
    except Exception as error:
        if os.getenv(_TRACEBACK):
            raise
        _stop(*_described(error))
