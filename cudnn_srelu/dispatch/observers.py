"""Two ways to watch calls: recording what is launched, and a dry run that launches nothing."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from cudnn_srelu.planning import Selection
from cudnn_srelu.problem import Device, Problem


class Launched(NamedTuple):
    problem: Problem
    device: Device
    selection: Selection


records: dict[int, list[Launched]] = {}
dry_calls: ContextVar[list[tuple[Problem, Device]] | None] = ContextVar("dry_calls", default=None)


@contextlib.contextmanager
def record() -> Iterator[list[Launched]]:
    """Collects each GEMM that is launched inside the block, from any thread. One with an empty D is not launched."""
    launches: list[Launched] = []
    records[id(launches)] = launches
    try:
        yield launches
    finally:
        del records[id(launches)]


def report(launched: Launched) -> None:
    for launches in list(records.values()):
        launches.append(launched)


@contextlib.contextmanager
def dry_run() -> Iterator[list[tuple[Problem, Device]]]:
    """Inside the block this thread's calls are validated and collected. They build nothing, and return zeros."""
    problems: list[tuple[Problem, Device]] = []
    token = dry_calls.set(problems)
    try:
        yield problems
    finally:
        dry_calls.reset(token)


def zeroed(tensor: torch.Tensor) -> torch.Tensor:
    """Through its storage, since torch cannot fill FP4."""
    torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).zero_()
    return tensor
