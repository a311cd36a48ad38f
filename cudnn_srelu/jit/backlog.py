"""Putting compilations off, so that many can run at once.

While a backlog is open, a kernel that is neither in memory nor in Triton's disk cache joins it, and the call that
wanted it ends in `Postponed`. No cache keeps a plan that was broken off, so that call can simply be made again.
"""

import contextlib
from collections.abc import Callable, Generator, Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from cudnn_srelu.jit.forks import in_forks


class Postponed(Exception):
    """A kernel has yet to be compiled."""


class Compilation(NamedTuple):
    kernel: str
    run: Callable[[], object]  # it leaves its result in the disk cache
    is_long: bool


class Backlog:
    def __init__(self) -> None:
        self.waiting: dict[Hashable, Compilation] = {}
        # These are never put off again: if one failed, it now fails in this process, with its own error.
        self.tried: set[Hashable] = set()

    def work_off(self) -> Generator[None, None, None]:
        """Yields as each compilation ends."""
        longest_first = sorted(self.waiting.values(), key=lambda each: not each.is_long)
        self.tried.update(self.waiting)
        self.waiting.clear()
        yield from in_forks([(f"compiling {each.kernel}", each.run) for each in longest_first])


current: ContextVar[Backlog | None] = ContextVar("backlog", default=None)


@contextlib.contextmanager
def postponing() -> Iterator[Backlog]:
    """For this thread."""
    token = current.set(backlog := Backlog())
    try:
        yield backlog
    finally:
        current.reset(token)
