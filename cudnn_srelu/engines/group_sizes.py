"""The tiles that groups are expected to make, where only the device knows their sizes."""

import functools
import math

from cudnn_srelu.problem import Problem

# Nobody says how a router will spread its tokens, so plans are made for a mixture of even and skewed routing.
_SKEWED_SHARE = 0.45  # of the routings
_FAVOURED_SHARE = 0.6  # of the groups, that skewed routing uses


def mean_rows(problem: Problem) -> float:
    return problem.m / problem.l if problem.grouping == "contiguous" else max(problem.typical_m, 1)


@functools.lru_cache(maxsize=256)
def tiles_of_a_group(mean: float, tile_m: int, rows: int = 0) -> float:
    """Returns how many tiles are expected to hold more than `rows` rows, in a group that has `mean` on average.

    Even routing gives Poisson's sizes, which are nearly normal, and skewed routing gives geometric ones.
    """
    reach = range(rows, round(mean + 5 * mean**0.5) + 1, tile_m)
    even = sum(math.erfc((row + 0.5 - mean) / (2 * mean) ** 0.5) / 2 if row else -math.expm1(-mean) for row in reach)
    ratio = mean / (_FAVOURED_SHARE + mean)
    skewed = _FAVOURED_SHARE * ratio ** (rows + 1) / (1 - ratio**tile_m)
    return (1 - _SKEWED_SHARE) * even + _SKEWED_SHARE * skewed
