"""Runs measurements in worker processes, to fill the compilers' disk caches in parallel and to outlive a GPU fault."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import torch

from cudnn_srelu.jit.workers import Workers, attempt
from cudnn_srelu.measure.machine import local_device
from cudnn_srelu.measure.progress import Progress

Result = TypeVar("Result")

PATIENCE = 180  # seconds, after which a task counts as hung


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
        """Starts the worker on `task` without waiting for it."""
        if self._workers:
            self._workers.submit(attempt, functools.partial(_run_and_release, task))

    def run(self, task: Callable[..., Result], *arguments: Any) -> Result:
        """Returns the task's result. Raises `ChildProcessError` if it hangs or kills its process."""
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
    """Returns the task's result, and whether this process can still use its device."""
    return task(*arguments), device_is_sound()


def device_is_sound() -> bool:
    try:
        torch.rand(1, device=local_device()).item()  # fails after a fault, or a capture that broke off
        torch.cuda.empty_cache()  # returns the pools of dead graphs
    except RuntimeError:
        return False
    return True


def warm_caches(tasks: Sequence[Callable[[], Any]], jobs: int, progress: Progress) -> None:
    """Runs each task for what it compiles. One that fails is reported when it runs again for real."""
    if jobs < 2 or not tasks:
        return
    with Workers(min(jobs, len(tasks))) as workers:
        ended = workers.attempt_all([functools.partial(_run_and_release, task) for task in tasks], PATIENCE)
        try:
            for _ in progress.over(tasks, lambda _: "compiling"):
                next(ended)
        except ChildProcessError as error:
            progress.warn(f"{error}; what is left will be compiled on first use")


def _run_and_release(task: Callable[[], Any]) -> None:
    """Runs a task, and then gives its GPU memory back for the other workers."""
    with contextlib.suppress(Exception):
        task()
    torch.cuda.empty_cache()
