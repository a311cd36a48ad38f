"""The judge: the documented equations in float64, sharing no code with the package.

Values here are float64 `(L, rows, columns)` on the CPU; `read` brings a tensor of the API into that form. An answer is
an `Interval` that holds whatever correct fp32 arithmetic may give. Rounding is monotonic, so a stored element is right
exactly when it lies between the rounded ends of its interval: there is no tolerance to choose.

    a, b = random_operand("nvfp4", m, k, seed=0), random_operand("nvfp4", n, k, seed=1)
    ...  # run on a.data(device), a.scales(device), ...
    c, d = forward(product(a.values, b.values), prob)
    assert_stored("D", d_tensor, d)
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

E2M1, E4M3, E5M2, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32

# Number formats


class Number(NamedTuple):
    fraction_bits: int
    smallest_normal: float
    largest: float


NUMBERS = {
    E2M1: Number(1, 1.0, 6.0),
    E4M3: Number(3, 2.0**-6, 448.0),
    E5M2: Number(2, 2.0**-14, 57344.0),
    E8M0: Number(0, 2.0**-127, 2.0**127),
    FP16: Number(10, 2.0**-14, 65504.0),
    BF16: Number(7, 2.0**-126, 2.0**128 - 2.0**120),
    FP32: Number(23, 2.0**-126, 2.0**128 - 2.0**104),
}


def _code_table(dtype, bits):
    fraction_bits, smallest_normal, largest = NUMBERS[dtype]
    magnitudes = []
    for code in range(1 << (bits - 1)):
        exponent, fraction = divmod(code, 1 << fraction_bits)
        significand = (exponent > 0) + fraction / (1 << fraction_bits)
        value = significand * smallest_normal * 2.0 ** max(exponent - 1, 0)
        magnitudes.append(value if value <= largest else math.nan if fraction else math.inf)
    return torch.tensor(magnitudes + [-each for each in magnitudes], dtype=torch.float64)


# The value of each code.
CODES = {
    E2M1: _code_table(E2M1, 4),
    E4M3: _code_table(E4M3, 8),
    E5M2: _code_table(E5M2, 8),
    E8M0: torch.tensor([2.0 ** (code - 127) for code in range(255)] + [math.nan], dtype=torch.float64),
}


class Format(NamedTuple):
    element: torch.dtype
    scale: torch.dtype
    block: int


FORMATS = {
    "nvfp4": Format(E2M1, E4M3, 16),
    "mxfp4": Format(E2M1, E8M0, 32),
    "mxfp4_16": Format(E2M1, E8M0, 16),
    "mxfp8": Format(E4M3, E8M0, 32),
    "mxfp8_e5m2": Format(E5M2, E8M0, 32),
}


def ceil_div(value, divisor):
    return -(-value // divisor)


def rounded(values, dtype, direction=torch.round):
    """To the nearest value of `dtype`, ties to even. Formats of 8 bits or fewer saturate; the others overflow."""
    fraction_bits, smallest_normal, largest = NUMBERS[dtype]
    binade = (values.contiguous().view(torch.int64) & 0x7FF << 52).view(torch.float64)
    step = binade.clamp(smallest_normal, 2.0**200) * 2.0**-fraction_bits
    result = direction(values / step) * step
    if dtype in CODES:
        return result.clamp(smallest_normal if dtype == E8M0 else -largest, largest)
    return torch.where(result.abs() > largest, result * math.inf, result)


def encode(values, dtype):
    """The codes of the values nearest to `values`."""
    table = CODES[dtype][: 255 if dtype == E8M0 else len(CODES[dtype]) // 2]
    codes = torch.bucketize(rounded(values.abs(), dtype), table[table.isfinite()])
    return (codes + (values < 0) * len(table)).to(torch.uint8)


# Memory

POISON = 0xFF  # a NaN in every format that has one
GUARD = 512  # bytes on each side


def poisoned(shape, strides, dtype, device, offset=0):
    """A tensor of NaN, with more poison in its gaps and around it. Strides and `offset` count elements."""
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.full((2 * GUARD + (offset + span) * dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
    return memory.view(dtype).as_strided(shape, strides, GUARD // dtype.itemsize + offset)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.dtype.itemsize])


def memory_of(tensor):
    """A copy of every byte of the allocation that `tensor` lies in."""
    return torch.zeros(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).to("cpu", copy=True)


def assert_guards_intact(name, tensor):
    memory, own = memory_of(tensor), bits(tensor)
    memory.view(own.dtype).as_strided(own.shape, own.stride(), own.storage_offset()).bitwise_or_(
        torch.tensor(-1).to(own.dtype)
    )
    hits = (memory != POISON).nonzero().flatten() - own.storage_offset() * own.element_size()
    assert not len(hits), (
        f"{name} {tuple(own.shape)}, strides {own.stride()}: {len(hits)} bytes outside it were written, "
        f"at {_runs(hits)} from its start"
    )


class PoisonedAllocations(TorchFunctionMode):
    """Poisons what the code under test allocates for itself, outputs and workspaces, and guards the end of each."""

    def __init__(self):
        super().__init__()
        self.guards = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" not in getattr(func, "__name__", "") or result.is_meta or not result.numel():
            return result
        size = result.untyped_storage().nbytes()
        memory = torch.full((size + GUARD,), POISON, dtype=torch.uint8, device=result.device)
        self.guards.append((f"{result.dtype} {tuple(result.shape)}", memory[size:]))
        return memory.view(result.dtype).as_strided(result.shape, result.stride())

    def __exit__(self, *failure):
        super().__exit__(*failure)
        overrun = [name for name, guard in self.guards if (guard != POISON).any()]
        assert not overrun, f"the call wrote past the end of its own {overrun}"


VIEWS = ("compact", "padded", "offset", "interleaved")


def poisoned_matrix(rows, columns, batch, dtype, device, column_major=False, view="compact"):
    """`(rows, columns, L)`. "padded" is aligned with gaps, "offset" unaligned; "interleaved" has L in the middle."""
    fast, slow = (rows, columns) if column_major else (columns, rows)
    pitch = {"padded": ceil_div(fast, 32) * 32 + 32, "offset": fast + 3}.get(view, fast)
    batch_stride = pitch * (slow if view == "compact" else slow + 2)
    if view == "interleaved":
        pitch, batch_stride = fast * batch, fast
    strides = (1, pitch, batch_stride) if column_major else (pitch, 1, batch_stride)
    return poisoned((rows, columns, batch), strides, dtype, device, offset=int(view == "offset"))


def matrix(stored, device, column_major=False, view="compact"):
    """`(L, rows, columns)` of any dtype, as the API's `(rows, columns, L)` amid poison."""
    batch, rows, columns = stored.shape
    result = poisoned_matrix(rows, columns, batch, stored.dtype, device, column_major, view)
    bits(result).copy_(bits(stored).permute(1, 2, 0))
    return result


SCALE_LAYOUTS = ("swizzled", "unpermuted", "offset", "six_axes_over_rows", "rows", "rows_padded")


def poisoned_scales(rows, blocks, batch, dtype, device, layout="swizzled"):
    if layout in ("rows", "rows_padded"):
        pitch = blocks if layout == "rows" else ceil_div(blocks, 16) * 16
        return poisoned((rows, pitch, batch), (pitch, 1, rows * pitch), dtype, device)
    row_tiles, block_tiles = ceil_div(rows, 128), ceil_div(blocks, 4)
    pitch, size = 4 * block_tiles, 512 * row_tiles * block_tiles
    strides = (16, 4, 512 * block_tiles, 1, 512, size)
    if layout == "six_axes_over_rows":
        strides = (pitch, 32 * pitch, 128 * pitch, 1, 4, size)
    scales = poisoned((32, 4, row_tiles, 4, block_tiles, batch), strides, dtype, device, int(layout == "offset"))
    return scales.permute(5, 2, 4, 0, 1, 3) if layout == "unpermuted" else scales


def _scale_index(scales, batch, rows, blocks):
    """Where each `(l, row, block)` lies in a scale tensor of any layout."""
    l, r, b = torch.meshgrid(torch.arange(batch), torch.arange(rows), torch.arange(blocks), indexing="ij")
    if scales.ndim == 3:
        return r, b, l
    if scales.shape[:5] == (32, 4, ceil_div(rows, 128), 4, ceil_div(blocks, 4)):
        return r % 32, r // 32 % 4, r // 128, b % 4, b // 4, l
    return l, r // 128, b // 4, r % 32, r // 32 % 4, b % 4


def decode(tensor):
    tensor = tensor.detach()
    return CODES[tensor.dtype][bits(tensor).cpu().long()] if tensor.dtype in CODES else tensor.cpu().double()


def read(tensor):
    """The values of a `(rows, columns, L)` tensor. FP4 is taken to be packed along its columns."""
    if tensor.dtype in (E2M1, torch.uint8):
        packed = bits(tensor).cpu().long().permute(2, 0, 1)
        return CODES[E2M1][torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)]
    return decode(tensor).permute(2, 0, 1)


def read_scales(scales, batch, rows, blocks):
    return decode(scales)[_scale_index(scales, batch, rows, blocks)]


def _spread(scales, block, columns):
    return scales.repeat_interleave(block, dim=-1)[..., :columns]


def dequantized(data, scales, block):
    """The values of k-major data and its scales."""
    values = read(data)
    batch, rows, columns = values.shape
    return values * _spread(read_scales(scales, batch, rows, ceil_div(columns, block)), block, columns)


# Operands


@dataclass
class Operand:
    """A block-scaled matrix, by its codes, which a test may edit."""

    format: Format
    codes: torch.Tensor  # uint8 (L, rows, K)
    scale_codes: torch.Tensor  # uint8 (L, rows, blocks)

    @property
    def values(self):
        element, scale, block = self.format
        scales = _spread(CODES[scale][self.scale_codes.long()], block, self.codes.shape[-1])
        return CODES[element][self.codes.long()] * scales

    def data(self, device="cpu", column_major=False, view="compact"):
        codes = self.codes
        if self.format.element == E2M1:
            even, odd = (codes[:, 0::2], codes[:, 1::2]) if column_major else (codes[..., 0::2], codes[..., 1::2])
            codes = even | odd << 4
        return matrix(codes, device, column_major, view).view(self.format.element)

    def scales(self, device="cpu", layout="swizzled"):
        """With NaN in all of their padding."""
        batch, rows, blocks = self.scale_codes.shape
        result = poisoned_scales(rows, blocks, batch, torch.uint8, device, layout)
        staged = result.cpu()
        staged[_scale_index(result, batch, rows, blocks)] = self.scale_codes
        return result.copy_(staged).view(self.format.scale)


def operand(format, elements, scales=1.0):
    """From `(L, rows, K)` elements and whatever broadcasts to their `(L, rows, blocks)` scales."""
    format = FORMATS[format]
    shape = (*elements.shape[:2], ceil_div(elements.shape[2], format.block))
    scales = torch.as_tensor(scales, dtype=torch.float64).expand(shape)
    return Operand(format, encode(elements.double(), format.element), encode(scales, format.scale))


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def uniform(*shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).double()


def random_operand(format, rows, k, batch=1, *, seed):
    """Gaussian elements that fill their format, under scales that differ by row and block; values are near 1/2."""
    element, _, block = FORMATS[format]
    spread = NUMBERS[element].largest / 2.5
    exponents = 3 * uniform(batch, rows, ceil_div(k, block), seed=seed + 7919) + 2 * uniform(batch, rows, 1, seed=~seed)
    return operand(format, normal(batch, rows, k, seed=seed) * spread, 2 ** (exponents - 4) / spread)


# Arithmetic

ULP = 2.0**-23  # the most that one fp32 operation loses, relatively, if it truncates
TINY = 2.0**-126  # below this, fp32 may flush to zero


class Interval(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor

    def map(self, monotonic):
        return Interval(monotonic(self.low), monotonic(self.high))

    def times(self, factor):
        ends = self.low * factor, self.high * factor
        return Interval(torch.minimum(*ends), torch.maximum(*ends))

    def after(self, operations):
        """What is left of the certainty after that many fp32 operations."""

        def raised(value):
            value = value * (1 + value.sign() * operations * ULP)
            return torch.where(value.abs() < TINY, (value > 0) * TINY, value)

        return Interval(-raised(-self.low), raised(self.high))

    def magnitude(self):
        """Of `abs`, with NaN as 0, which is how a maximum skips it."""
        low = torch.maximum(self.low, -self.high).clamp(min=0)
        return Interval(low, torch.maximum(-self.low, self.high)).map(lambda end: end.nan_to_num(0.0, math.inf))


def _quantum(values):
    """For each row, the largest power of two that divides all of it."""
    fraction, exponent = torch.frexp(values.nan_to_num(0.0, 0.0, 0.0))
    integer = (fraction * 2.0**53).long()
    lowest_bit = (integer & -integer) * torch.exp2(exponent.double() - 53)
    return pad(lowest_bit.masked_fill(integer == 0, 2.0**200), (0, 1), value=2.0**200).amin(dim=-1, keepdim=True)


def _fp8_core_error(a, b):
    """Hopper's FP8 tensor cores add 32 products to the running sum at a time, keeping 13 bits below the largest.

    Between promotions, 128 products and 4 sums, going in and coming out, each lose less than that last bit.
    """
    error = 0
    for a_run, b_run in zip(a.split(128, dim=-1), b.split(128, dim=-1), strict=True):
        largest, running = (a_run**4 @ b_run.mT**4) ** 0.25, 0  # no single product is larger
        for a_step, b_step in zip(a_run.split(32, dim=-1), b_run.split(32, dim=-1), strict=True):
            running = running + a_step @ b_step.mT
            largest = torch.maximum(largest, running.abs())
        error = error + (128 + 2 * 4) * 2.0**-13 * largest
    return error


def product(a, b, fp8_cores=False):
    """Σₖ a·b with exact operands, summed in fp32 in any order, by adders that round or truncate."""
    exact, total = a @ b.mT, a.abs() @ b.abs().mT
    # Each of K additions loses at most an ulp of a partial sum, and none of those exceeds all products of one sign.
    error = a.shape[-1] * ULP * (total + exact.abs()) / 2
    # Nothing is lost if every partial sum is a small enough multiple of one power of two.
    error = error.masked_fill(total <= 2.0**22 * _quantum(a) * _quantum(b).mT, 0.0)
    if fp8_cores:
        error = error + _fp8_core_error(a, b)
    return Interval(exact - error, exact + error)


def may_use_fp8_cores(engine, format, *output_dtypes):
    """The one exception to fp32 accumulation. `format` is "fp8" for unscaled operands; None for mixed ones."""
    return engine == "hopper" and format in ("mxfp4", "mxfp4_16", "fp8") and FP32 not in output_dtypes


def affine(sums, alpha=1.0, bias=None):
    """X. `alpha` is the product of every factor, of which there are at most five."""
    x = sums.times(alpha).after(5)
    return x if bias is None else x.map(lambda end: end + bias).after(1)


def forward(sums, prob=1.0, alpha=1.0, bias=None, activation="srelu"):
    """C and D. `prob`, `alpha` and `bias` broadcast against `(L, M, N)`."""
    c = affine(sums, alpha, bias)
    activated = c.map(lambda end: end.relu() ** 2).after(1) if activation else c
    return c, activated.times(prob).after(1)


def backward(sums, grad, prob=1.0, alpha=1.0, bias=None):
    """D and dprob."""
    relu = affine(sums, alpha, bias).map(torch.relu)
    terms = relu.map(torch.square).times(grad).after(2)
    slack = grad.shape[-1] * ULP * terms.magnitude().high
    dprob = Interval(terms.low - slack, terms.high + slack).map(lambda end: end.sum(dim=-1, keepdim=True))
    return relu.times(2 * grad * prob).after(2), dprob


# Comparison


def _runs(indices, limit=12):
    runs = []
    for index in indices.unique().tolist():
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:limit])
    return shown + (f" and {len(runs) - limit} more runs to {runs[-1][1]}" if len(runs) > limit else "")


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
        *(f"  {axis}: {_runs(places[:, i])}" for i, axis in enumerate(("batches", "rows", "columns"))),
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
    inverse = _spread(torch.where(stored == 0, 0.0, 1 / stored), block, columns)
    assert_within(name, got, wanted.times(inverse).after(2).map(lambda end: rounded(end, dtype)), where)
    if where.all() and scales.ndim == 6:
        assert decode(scales).isfinite().all(), f"the padding of {name}'s scales is not all finite"
