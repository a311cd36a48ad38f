"""Running functions on all cores, for what they leave on disk.

A forked worker imports nothing and unpickles nothing, needs no `__main__` guard, and can be started by a daemonic
process, which `multiprocessing` forbids. It must not touch CUDA, which does not survive a fork.
"""

import contextlib
import gc
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

Task = tuple[str, Callable[[], object]]  # what it is doing, and the function

PATIENCE = 600  # seconds, after which the workers count as hung


def in_forks(tasks: Sequence[Task]) -> Iterator[None]:
    """Starts the tasks in order, and yields as each ends. One that raises is a warning; a lost worker is an error."""
    left = list(reversed(range(len(tasks))))
    pids: list[int] = []
    busy: dict[Any, str] = {}

    def hand_out(worker: Any) -> None:
        busy[worker] = tasks[left[-1]][0]
        worker.send(left.pop())

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_end, pids)
        for _ in range(min(len(os.sched_getaffinity(0)), len(tasks))):
            ours, theirs = Pipe()
            cleanup.enter_context(ours)
            with theirs, warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of other threads, whose locks no task takes
                if (pid := os.fork()) == 0:
                    _serve(tasks, theirs, ours)
                pids.append(pid)
            hand_out(ours)
        while busy:
            if not (ready := wait(list(busy), PATIENCE)):
                raise ChildProcessError(f"a worker has been {next(iter(busy.values()))} for {PATIENCE} s")
            worker: Any = ready[0]
            doing = busy.pop(worker)
            try:
                failure = worker.recv()
            except (EOFError, ConnectionError):
                raise ChildProcessError(f"a worker died while {doing}: it crashed, or ran out of memory") from None
            if failure:
                warnings.warn(f"a worker failed while {doing}: {failure}", stacklevel=1)
            if left:
                hand_out(worker)
            yield


def _serve(tasks: Sequence[Task], parent: Connection, parents_end: Connection) -> NoReturn:
    """Runs none of the parent's finalizers, signal handlers or exit hooks."""
    try:
        gc.freeze()
        gc.enable()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        parents_end.close()  # so that `recv` fails if the parent is gone
        while True:
            _, run = tasks[parent.recv()]
            try:
                run()
            except Exception as error:
                parent.send(f"{type(error).__name__}: {error}")
            else:
                parent.send(None)
    finally:
        os._exit(0)


def _end(pids: Sequence[int]) -> None:
    """A program that ignores SIGCHLD has no children to wait for."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
