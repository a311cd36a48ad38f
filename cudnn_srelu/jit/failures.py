"""What it means when Triton fails.

If its back end cannot compile a kernel for an architecture, that candidate is declined. An error in a kernel's source
is ours and is raised as it is. So is trouble with the cache folder, which no other candidate would escape.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from triton.runtime.errors import PTXASError

from cudnn_srelu.errors import Unsupported

_NEWEST_TRIED = (3, 8)  # no failure is known under it
_OLDEST_FOR = {110: (3, 7)}  # before that, its ptxas does not know the architecture

_warned: set[tuple[str, int]] = set()


def triton_version() -> tuple[int, ...]:
    return tuple(map(int, triton.__version__.split(".")[:2]))


def decline(what: str, arch: int, needed: tuple[int, int] | None = None, cause: str = "") -> Unsupported:
    """Returns the error to raise. It warns once too, since otherwise a slower candidate would run unnoticed."""
    message = _cannot_compile(what, arch, needed, cause)
    if (what, arch) not in _warned:
        _warned.add((what, arch))
        warnings.warn(f"{message}. The next candidate is tried, unless this one is pinned", stacklevel=1)
    return Unsupported(message)


def _cannot_compile(what: str, arch: int, needed: tuple[int, int] | None, cause: str = "") -> str:
    message = f"Triton {triton.__version__} cannot compile {what} for SM{arch}{cause and f' ({cause})'}"
    major, minor = needed or _NEWEST_TRIED
    if triton_version() >= (major, minor):
        return message
    return f"{message}; {'that needs' if needed else 'try'} Triton {major}.{minor} or later"


@contextlib.contextmanager
def explained(kernel: str, arch: int) -> Iterator[None]:
    """Turns what a compilation raises into a declined candidate, or an error that says what to do."""
    if triton_version() < _OLDEST_FOR.get(arch, ()):
        raise Unsupported(_cannot_compile("any kernel", arch, _OLDEST_FOR[arch]))
    try:
        yield
    except PTXASError as error:
        complaints = [line for line in str(error).splitlines() if line.startswith("ptxas")]
        raise decline(kernel, arch, cause=complaints[0] if complaints else "ptxas failed") from error
    except RuntimeError as error:
        if "PassManager::run failed" not in str(error):
            raise
        raise decline(kernel, arch, cause="one of its passes failed") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise _damaged(kernel) from error
    except OSError as error:
        folder = Path(triton.knobs.cache.dir)
        # A full disk names no file, and a folder that cannot be made may name one above it.
        path = Path(error.filename or folder)
        if not (path.is_relative_to(folder) or folder.is_relative_to(path)):
            raise
        raise OSError(
            error.errno,
            f"Triton cannot use its cache in {folder} ({error.strerror}); "
            "set TRITON_CACHE_DIR to a folder that can be written",
        ) from error


def check_whole(binary: Any) -> None:
    """Raises if the binary came from an emptied file, since Triton hands back whatever its cache holds."""
    if not (binary.kernel and binary.asm.get("ptx")):
        raise _damaged(binary.name)


def _damaged(kernel: str) -> OSError:
    folder = Path(triton.knobs.cache.dir)
    emptied = sorted({str(file.parent) for file in folder.glob(f"*/*{kernel}.*") if not file.stat().st_size})
    return OSError(
        f"Triton's cache holds a damaged copy of {kernel}; "
        f"delete {' and '.join(emptied) or folder}, or set TRITON_CACHE_DIR to another folder"
    )
