"""Worker processes: to fill the compilers' disk caches in parallel, and to outlive a GPU fault."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar

import torch

from cudnn_srelu.measure.machine import local_device
from cudnn_srelu.measure.progress import Progress

Result = TypeVar("Result")

PATIENCE = 180  # seconds, after which a task counts as hung


class Workers(futures.ProcessPoolExecutor):
    def __init__(self, count: int) -> None:
        super().__init__(count, multiprocessing.get_context("spawn"), _settle)

    def submit(self, task: Callable[..., Result], /, *arguments: Any, **options: Any) -> futures.Future[Result]:
        """This may start a worker, which spends seconds on imports before `_settle` can ignore Ctrl-C."""
        with _interrupts_held():
            return super().submit(task, *arguments, **options)

    def stop(self) -> None:
        """Without waiting, since a worker may be stuck in a kernel."""
        processes = list((self._processes or {}).values())
        for process in processes:
            process.kill()
        self.shutdown(cancel_futures=True)

    def __exit__(self, *_: object) -> None:
        self.stop()


class Isolated:
    """Runs one task at a time in a worker, and replaces the worker if a task ruins it."""

    def __init__(self, needed: bool) -> None:
        self._workers = Workers(1) if needed else None

    def __enter__(self) -> "Isolated":
        return self

    def __exit__(self, *_: object) -> None:
        if self._workers:
            self._workers.stop()

    def prepare(self, task: Callable[[], Any]) -> None:
        """Start the worker on `task` without waiting for it."""
        if self._workers:
            self._workers.submit(_attempt, task)

    def run(self, task: Callable[..., Result], *arguments: Any) -> Result:
        """Raises `ChildProcessError` if the task hangs or kills its process."""
        if self._workers is None:
            return task(*arguments)
        sound = False
        try:
            result, sound = self._workers.submit(_run_and_probe, task, *arguments).result(PATIENCE)
            return result
        except futures.TimeoutError:
            raise ChildProcessError(f"there was no result in {PATIENCE} s") from None
        except futures.BrokenExecutor:
            raise ChildProcessError("the process that ran it died") from None
        finally:
            if not sound:
                self._workers.stop()
                self._workers = Workers(1)


def _run_and_probe(task: Callable[..., Result], *arguments: Any) -> tuple[Result, bool]:
    """The result, and whether this process can still use its device."""
    return task(*arguments), device_is_sound()


def device_is_sound() -> bool:
    try:
        torch.rand(1, device=local_device()).item()  # fails after a fault, or a capture that broke off
        torch.cuda.empty_cache()  # returns the pools of dead graphs
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A process that is started inside the block inherits the signal mask."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _settle() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # an interrupt is the parent's to handle
    os.dup2(2, 1)  # and so is standard output
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def warm_caches(tasks: Sequence[Callable[[], Any]], jobs: int, progress: Progress) -> None:
    """Run each task for what it compiles. One that fails is reported when it runs again for real."""
    if jobs < 2 or not tasks:
        return
    with Workers(min(jobs, len(tasks))) as workers:
        pending = [workers.submit(_attempt, task) for task in tasks]
        try:
            for future in progress.over(pending, lambda _: "compiling"):
                future.result(PATIENCE)
        except (futures.TimeoutError, futures.BrokenExecutor):
            progress.warn("a worker hung or died; what is left will be compiled on first use")


def _attempt(task: Callable[[], Any]) -> None:
    with contextlib.suppress(Exception):
        task()
    with contextlib.suppress(RuntimeError):
        torch.cuda.empty_cache()
