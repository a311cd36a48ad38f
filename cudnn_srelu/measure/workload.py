"""A call as the command line names it: format, sizes and variant."""

import random
from collections import Counter
from dataclasses import MISSING, dataclass, fields
from typing import Literal

import torch

from cudnn_srelu.formats import BF16, E4M3, FORMATS, FP16, FP32, BlockFormat, Element, ceil_div
from cudnn_srelu.problem import Grouping

PLAIN_ELEMENTS = {element.name: element for element in (BF16, FP16, FP32)}
QUANTIZED_OUTPUTS = ("mxfp8", "mxfp4", "nvfp4")
_MOST_ELEMENTS = 1 << 60  # with padding, and in bytes, still within torch's 64-bit sizes

Routing = Literal["even", "skewed", "random"]


@dataclass(frozen=True)
class Workload:
    format: str  # a block format, or "fp8": E4M3 with fp32 scales
    m: int  # in the contiguous grouping, the rows of all experts together
    n: int
    k: int
    l: int = 1
    backward: bool = False
    grouping: Grouping = "dense"
    expected_m: int | None = None  # the mean row count of a masked batch
    a_dtype: str | None = None  # "bf16" or "fp16" leaves A unquantized
    d_dtype: str = "bf16"  # one of PLAIN_ELEMENTS or QUANTIZED_OUTPUTS
    activation: Literal["srelu", "none"] = "srelu"
    bias: bool = False
    per_channel: bool = False  # "fp8" has a scale for each row of A and B, rather than one for each tensor
    transposed: bool = False  # m-major outputs, and m- and n-major operands if they are FP8
    routing: Routing = "even"
    squared_a: bool = False  # A holds squared-ReLU outputs, whose scales spread far wider than Gaussian data's
    allow_fp8: bool = False

    def __post_init__(self) -> None:
        if self.format != "fp8" and self.element.packing == 2 and self.k % 2:
            raise ValueError(f"K is {self.k}; {self.format} packs two values in a byte, so it must be even")
        if self.d_format and self.d_format.element.packing == 2 and self.n % 2:
            raise ValueError(f"N is {self.n}; a D in {self.d_dtype} packs two values in a byte, so it must be even")
        if self.l * max(self.m * self.n, self.m * self.k, self.n * self.k) > _MOST_ELEMENTS:
            raise ValueError(f"{self} has a tensor of more than 2^60 elements, which is too large to address")
        if self.per_channel and self.format != "fp8":
            raise ValueError("--per-channel needs --format fp8")
        if self.format == "fp8" and self.a_dtype:
            raise ValueError("--a-dtype needs block-scaled weights; the format is fp8")
        if self.expected_m is not None and self.grouping != "masked":
            raise ValueError("--expected-m needs --grouping masked")
        if self.backward and not (self.has_wrapper and self.grouping == "dense"):
            raise ValueError(
                "the backward pass takes dense block-scaled operands, with no bias and the usual activation"
            )

    def __str__(self) -> str:
        sizes = (self.m, self.n, self.k) if self.l == 1 else (self.m, self.n, self.k, self.l)
        changed = {
            field.name: value
            for field in fields(self)
            if field.name != "l" and field.default not in (MISSING, value := getattr(self, field.name))
        }
        variant = (name if value is True else f"{name}={value}" for name, value in changed.items())
        return " ".join([self.format, "×".join(map(str, sizes)), *variant])

    @property
    def element(self) -> Element:
        return E4M3 if self.format == "fp8" else FORMATS[self.format].element

    @property
    def d_format(self) -> BlockFormat | None:
        return FORMATS.get(self.d_dtype)

    @property
    def c_dtype(self) -> torch.dtype:
        return PLAIN_ELEMENTS.get(self.d_dtype, BF16).dtype

    @property
    def row_batches(self) -> int:
        return 1 if self.grouping == "contiguous" else self.l

    @property
    def has_wrapper(self) -> bool:
        """Tells whether one of NVIDIA's wrappers can make this call. The others go through `gemm_srelu`."""
        if self.format == "fp8" or self.a_dtype or self.bias or self.activation != "srelu":
            return False
        dense_fp8_d = self.d_dtype == "mxfp8" and self.element.bits == 8 and self.grouping != "contiguous"
        return self.d_format is None or dense_fp8_d

    def row_counts(self) -> list[int]:
        """Counts the rows that meet each batch of B."""
        if self.grouping == "dense":
            return [self.m] * self.l
        total = self.m if self.grouping == "contiguous" else self.l * (self.expected_m or self.m)
        if self.routing == "even":
            counts = [ceil_div(total - batch, self.l) for batch in range(self.l)]
        else:
            # Skewed routing follows Zipf's law.
            weights = [1 / (rank + 1) if self.routing == "skewed" else 1 for rank in range(self.l)]
            chance = random.Random(0)
            chance.shuffle(weights)
            drawn = Counter(chance.choices(range(self.l), weights, k=total))
            counts = [drawn[batch] for batch in range(self.l)]
        return [min(count, self.m) for count in counts]
