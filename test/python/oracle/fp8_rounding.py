"""What `allow_fp8` makes of the operands before they are multiplied."""

import torch

from oracle.memory import spread
from oracle.number_formats import E2M1, E4M3, E5M2, E8M0, FP16, NUMBERS, rounded


def row_units(values):
    """For each row, the least power of two under which E4M3 holds it. NaN unless the row is finite."""
    peak = values.abs().amax(dim=-1, keepdim=True)
    unit = rounded(peak / NUMBERS[E4M3].largest, E8M0, torch.ceil).clamp(min=2.0**-126)
    return unit.where(peak.isfinite(), torch.nan)


def rounded_rows(values):
    """A, in E4M3 under each row's own unit."""
    unit = row_units(values)
    return rounded(values / unit, E4M3) * unit


def rounded_weights(values, scales, format):
    """B, from its `(L, N, K)` values and the `(L, N, blocks)` scales that they include."""
    if format.scale == E4M3:
        return rounded(values / 8, E4M3) * 8
    largest = scales.amax(dim=-1, keepdim=True)
    if format.element == E2M1:
        return rounded(values / largest * 2.0**13, E5M2, torch.trunc) * largest * 2.0**-13
    is_lost = spread(rounded(scales / largest, FP16) == 0, format.block, values.shape[-1])
    return rounded(values * ~is_lost / largest, format.element) * largest
