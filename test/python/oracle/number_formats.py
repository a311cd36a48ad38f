"""Number formats, and rounding to them."""

import math
from typing import NamedTuple

import torch

E2M1, E4M3, E5M2, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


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
