"""Assertions that say where an output is wrong."""

import torch
from torch.nn.functional import pad

from oracle.arithmetic import Interval
from oracle.memory import decode, read, read_scales, spell_runs, spread
from oracle.number_formats import E2M1, FP32, NUMBERS, ceil_div, rounded


def assert_within(name, got, wanted, where=True):
    """Each of the `(L, rows, columns)` values `got` that `where` selects lies in `wanted`, or both are NaN."""
    low, high = wanted
    assert got.shape == low.shape, f"{name} stands for {tuple(got.shape)}, not {tuple(low.shape)}"
    wrong = ~torch.where(low.isnan(), got.isnan(), (low <= got) & (got <= high)) & where
    if not wrong.any():
        return
    places, values = wrong.nonzero(), got[wrong]
    lines = [
        f"{name}: {len(places)} of {got.numel()} elements of (L, rows, columns) = {tuple(got.shape)} are wrong; "
        f"{int(values.isnan().sum())} of those are NaN (poison is NaN) and {int((values == 0).sum())} are zero",
        *(f"  {axis}: {spell_runs(places[:, i])}" for i, axis in enumerate(("batches", "rows", "columns"))),
    ]
    samples = torch.cat((places[:5], places[5 :: max(len(places) // 4, 1)]))
    for place in map(tuple, samples.tolist()):
        lines.append(f"  {list(place)} is {got[place]:.9g}, not in [{low[place]:.9g}, {high[place]:.9g}]")
    raise AssertionError("\n".join(lines))


def assert_equal(name, got, wanted, where=True):
    wanted = torch.as_tensor(wanted, dtype=torch.float64).expand(got.shape)
    assert_within(name, got, Interval(wanted, wanted), where)


def assert_stored(name, tensor, wanted, where=True):
    """A `(rows, columns, L)` tensor holds `wanted`, rounded once to its dtype."""
    assert_within(name, read(tensor), wanted.map(lambda end: rounded(end, tensor.dtype)), where)


def assert_amax(got, d, where=True):
    """`got` is one number: max|D| before rounding, over what `where` selects."""
    peak = d.magnitude().map(lambda end: pad(end.where(torch.as_tensor(where), 0.0).flatten(), (0, 1)).amax())
    assert_within("amax", decode(got).reshape(1, 1, 1), peak.map(lambda end: rounded(end.reshape(1, 1, 1), FP32)))


def assert_quantized(name, data, scales, block, wanted, norm_const=1.0, where=True):
    """`data` and its scales are `wanted * norm_const`, quantized in blocks along the columns.

    A scale is the block's peak over the largest element, rounded up; elements are judged under the scale as stored.
    """
    got, dtype = read(data), E2M1 if data.dtype == torch.uint8 else data.dtype
    batch, rows, columns = got.shape
    blocks = ceil_div(columns, block)
    where = torch.as_tensor(where).expand(got.shape)

    def block_max(values):
        return pad(values, (0, -columns % block)).unflatten(-1, (blocks, block)).amax(dim=-1)

    wanted = wanted.times(norm_const).after(3)
    peak = wanted.magnitude().map(block_max)
    allowed = peak.times(1 / NUMBERS[dtype].largest).after(2).map(lambda end: rounded(end, scales.dtype, torch.ceil))
    # A block of zeros may have any finite scale.
    zero = (peak.low == 0) & (block_max(got.abs().nan_to_num(0.0)) == 0)
    allowed = Interval(allowed.low, allowed.high.masked_fill(zero, NUMBERS[scales.dtype].largest))
    stored = read_scales(scales, batch, rows, blocks)
    assert_within(f"the scales of {name}", stored, allowed, block_max(where.double()) > 0)
    inverse = spread(torch.where(stored == 0, 0.0, 1 / stored), block, columns)
    assert_within(name, got, wanted.times(inverse).after(2).map(lambda end: rounded(end, dtype)), where)
    if where.all() and scales.ndim == 6:
        assert decode(scales).isfinite().all(), f"the padding of {name}'s scales is not all finite"
