"""Planning for row counts that no call has had yet.

A plan takes milliseconds, which a call whose kernels are built should not have to wait for. So a call that must build a
kernel, and waits far longer for that, also plans every other range of counts whose kernels are now there.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from cudnn_srelu.engines import load_engine
from cudnn_srelu.jit import compile_queue
from cudnn_srelu.planning import settings
from cudnn_srelu.planning.ranking import choices, under
from cudnn_srelu.problem import Device, Problem
from cudnn_srelu.problem.counts import row_range

MOST_ROWS = 16384


def kernels_built() -> int:
    return len(compile_queue.binaries)


def is_quick(problem: Problem, device: Device) -> bool:
    """Whether one of our own cost models is asked first. cuDNN would compile, and pins are for known counts."""
    rule = next(choices(under(settings(), problem), device, settings())).rule
    return not rule.knobs and hasattr(load_engine(rule.engine), "lower")


@functools.lru_cache(maxsize=64)
def _unplanned(family: Hashable) -> dict[int, tuple[Hashable, ...]]:
    """The top of each range, with the kernels that it was last found to lack."""
    counts = [1]
    while counts[-1] < MOST_ROWS:
        counts.append(row_range(counts[-1] + 1)[-1])
    return dict.fromkeys(counts, ())


def plan_other_counts(family: Hashable, planned: int, prepare: Callable[[int], Any]) -> None:
    """`family` is equal for calls that differ only in their counts. `prepare` caches one, and gives its plan if any."""
    if compile_queue.current.get() is not None:
        return  # `warm_up` is making every call itself
    unplanned = _unplanned(family)
    unplanned.pop(row_range(planned)[-1], None)
    with compile_queue.building_nothing():
        for count, lacking in list(unplanned.items()):
            if not all(kernel in compile_queue.binaries for kernel in lacking):
                continue
            try:
                if plan := prepare(count):
                    plan.get_ready()
            except compile_queue.Postponed as postponed:
                unplanned[count] = postponed.args
                continue
            except ValueError:
                pass  # a call with this count gets the error, if one ever comes
            unplanned.pop(count, None)
