"""Gluon's API moves, so an engine that is written in it switches itself off under a Triton that cannot compile it."""

import contextlib
import warnings
from collections.abc import Iterator

import triton

from cudnn_srelu.errors import Unsupported

# Under these versions an error in a kernel's source is a bug, and is raised as one.
KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")

_incompatibilities: dict[str, str] = {}


def check_switched_on(engine: str) -> None:
    if engine in _incompatibilities:
        raise Unsupported(_incompatibilities[engine])


@contextlib.contextmanager
def declining_an_unknown_triton(engine: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError, triton.CompilationError) as error:
        if ".".join(triton.__version__.split(".")[:2]) in KNOWN_TRITONS:
            raise
        cause = str(error).strip().splitlines()[-1]
        _incompatibilities[engine] = reason = f"Triton {triton.__version__} cannot compile its kernels ({cause})"
        warnings.warn(f"the {engine} engine is off: {reason}", RuntimeWarning, stacklevel=2)
        raise Unsupported(reason) from error
