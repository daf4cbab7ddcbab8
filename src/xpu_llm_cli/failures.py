"""Whatever stops a command becomes one line and a status."""

import errno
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
# PyTorch's CPU allocator and memory maps raise no class of their own. 1455 is a full paging file.
_NO_MEMORY = re.compile(
    r"(out of|not enough|(can't|cannot) allocate) memory|bad.alloc|(os error|WinError) 1455",
    re.IGNORECASE,
)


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


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        # Windows reports one so, as it does much else. What it refused is still in the buffer.
        try:
            sys.stdout.flush()
        except OSError:
            return True
    return isinstance(error, BrokenPipeError)


@contextmanager
def one_line_failures() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            print(file=sys.stderr)
        _stop(_INTERRUPTED, "Interrupted.")
    except Exception as error:
        if _is_closed_pipe(error):
            # The reader has what it wanted. Python would flush into the pipe again as it ends.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_CLOSED_PIPE)
        if os.getenv(_TRACEBACK):
            raise
        _stop(*_described(error))
