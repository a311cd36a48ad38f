"""The judge: the documented equations in float64, sharing no code with the package.

Values here are float64 `(L, rows, columns)` on the CPU; `read` brings a tensor of the API into that form. An answer is
an `Interval` that holds whatever correct fp32 arithmetic may give. Rounding is monotonic, so a stored element is right
exactly when it lies between the rounded ends of its interval: there is no tolerance to choose.

    a, b = random_operand("nvfp4", m, k, seed=0), random_operand("nvfp4", n, k, seed=1)
    ...  # run on a.data(device), a.scales(device), ...
    c, d = forward(product(a.values, b.values), prob)
    assert_stored("D", d_tensor, d)
"""

from oracle.arithmetic import (
    TINY,
    Interval,
    affine,
    backward,
    backward_from_saved,
    forward,
    may_use_fp8_cores,
    product,
    summed,
)
from oracle.comparison import assert_amax, assert_equal, assert_quantized, assert_stored, assert_within
from oracle.fp8_rounding import rounded_rows, rounded_weights, row_units
from oracle.memory import (
    POISON,
    SCALE_LAYOUTS,
    VIEWS,
    PoisonedAllocations,
    assert_guards_intact,
    bits,
    decode,
    dequantized,
    joined_scales,
    matrix,
    memory_of,
    poisoned,
    poisoned_matrix,
    poisoned_scales,
    read,
    read_scales,
)
from oracle.number_formats import (
    BF16,
    CODES,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FORMATS,
    FP16,
    FP32,
    NUMBERS,
    ceil_div,
    encode,
    rounded,
)
from oracle.operands import Operand, normal, operand, random_operand, uniform

__all__ = [
    "BF16",
    "CODES",
    "E2M1",
    "E4M3",
    "E5M2",
    "E8M0",
    "FORMATS",
    "FP16",
    "FP32",
    "NUMBERS",
    "POISON",
    "SCALE_LAYOUTS",
    "TINY",
    "VIEWS",
    "Interval",
    "Operand",
    "PoisonedAllocations",
    "affine",
    "assert_amax",
    "assert_equal",
    "assert_guards_intact",
    "assert_quantized",
    "assert_stored",
    "assert_within",
    "backward",
    "backward_from_saved",
    "bits",
    "ceil_div",
    "decode",
    "dequantized",
    "encode",
    "forward",
    "joined_scales",
    "matrix",
    "may_use_fp8_cores",
    "memory_of",
    "normal",
    "operand",
    "poisoned",
    "poisoned_matrix",
    "poisoned_scales",
    "product",
    "random_operand",
    "read",
    "read_scales",
    "rounded",
    "rounded_rows",
    "rounded_weights",
    "row_units",
    "summed",
    "uniform",
]
