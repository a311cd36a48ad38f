"""Putting compilations off, so that many can run at once.

While a compile queue is open, a kernel that is neither in memory nor in Triton's disk cache joins it, and the call that
wanted it ends in `Postponed`. No cache keeps a plan that was broken off, so that call can simply be made again.
"""

import contextlib
from collections.abc import Callable, Generator, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from cudnn_srelu.jit.forks import in_forks


class Postponed(Exception):
    """Kernels have yet to be built. The arguments are their keys in `binaries`."""


class Compilation(NamedTuple):
    kernel: str
    run: Callable[[], object]  # it leaves its result in the disk cache
    is_long: bool


class CompileQueue:
    def __init__(self) -> None:
        self.waiting: dict[Hashable, Compilation] = {}
        # These are never put off again: if one failed, it now fails in this process, with its own error.
        self.tried: set[Hashable] = set()

    def drain(self) -> Generator[None, None, None]:
        """Yields as each compilation ends."""
        longest_first = sorted(self.waiting.values(), key=lambda each: not each.is_long)
        self.tried.update(self.waiting)
        self.waiting.clear()
        yield from in_forks([(f"compiling {each.kernel}", each.run) for each in longest_first])


binaries: dict[Hashable, Any] = {}  # those in this process's memory
current: ContextVar[CompileQueue | None] = ContextVar("compile_queue", default=None)
may_build = ContextVar("may_build", default=True)


@contextlib.contextmanager
def building_nothing() -> Iterator[None]:
    """For this thread, any kernel that is not in memory is postponed, and joins no compile queue."""
    token = may_build.set(False)
    try:
        yield
    finally:
        may_build.reset(token)


@contextlib.contextmanager
def postponing() -> Iterator[CompileQueue]:
    """For this thread."""
    token = current.set(queue := CompileQueue())
    try:
        yield queue
    finally:
        current.reset(token)
