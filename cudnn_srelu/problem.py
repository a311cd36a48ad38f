"""What to compute and how it lies in memory, without any tensor or run-time value.

With Â and B̂ the dequantized operands, for row m, column n and batch (or expert) l:

    X = alpha * alpha[l] * a_scale[m, l] * b_scale[n, l] * Σₖ Â[m, k] B̂[n, k] + bias[n, l]

    activation   C    D
    "srelu"      X    prob * relu(X)²
    "none"       X    prob * X
    "dsrelu"     -    2 * grad * prob * relu(X), and dprob = Σₙ grad * relu(X)²

A factor that is absent is 1. With `sfd`, what is stored is `D * norm_const / d_scale`, block-quantized along N;
`d_col` and `sfd_col` hold the same values quantized along M. `amax` is `max|D|` before any of that.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from cudnn_srelu.formats import FORMATS, BlockFormat, Element, ceil_div, swizzled_strides
from cudnn_srelu.formats.scale_layout import SixAxes

Activation = Literal["srelu", "dsrelu", "none"]

# dense       L whole problems.
# masked      batch l has `group_rows[l]` valid rows, clamped to [0, M].
# contiguous  one M axis for all L experts: expert l ends at row `group_rows[l]`, clamped to [the previous end, M].
#             Whatever is indexed by row has one batch, and a batch stride of 0.
# A row that belongs to no batch may hold anything, is not written, and does not reach amax.
Grouping = Literal["dense", "masked", "contiguous"]


@dataclass(frozen=True)
class Matrix:
    """A `(rows, columns, batch)` array. Strides count torch elements: for FP4, bytes.

    The stride of a size-1 axis is whatever a compact array would have, so it can be trusted.
    """

    element: Element
    strides: tuple[int, int, int]
    column_major: bool = False  # rows are the fast axis, and the one that FP4 is packed along
    alignment: int = 16  # of the address in bytes, at most 16

    @classmethod
    def compact(cls, element: Element, rows: int, columns: int, column_major: bool = False) -> "Matrix":
        pitch = (rows if column_major else columns) // element.packing
        if column_major:
            return cls(element, (1, pitch, pitch * columns), True)
        return cls(element, (pitch, 1, pitch * rows))


@dataclass(frozen=True)
class Scales:
    """Block scales, by the strides of the six documented axes, which can describe a row-major array too."""

    element: Element
    block: int
    strides: SixAxes
    padded: bool = True  # memory exists for whole atoms of 128 rows by 4 blocks; false for row-major scales
    alignment: int = 16

    @classmethod
    def swizzled(cls, format: BlockFormat, rows: int, columns: int) -> "Scales":
        return cls(format.scale, format.block, swizzled_strides(rows, ceil_div(columns, format.block)))

    def is_swizzled(self, rows: int, columns: int) -> bool:
        """Whether each batch is in the usual memory order, which is what hardware reads."""
        return self.padded and self.strides[:5] == swizzled_strides(rows, ceil_div(columns, self.block))[:5]


@dataclass(frozen=True)
class Vector:
    """A value for each row or column, and each batch. A stride of 0 shares one value along that axis."""

    element: Element
    stride: int = 0
    batch_stride: int = 0


@dataclass(frozen=True)
class Problem:
    """Every optional field describes the tensor of the same name in `Tensors`; None means that there is none."""

    m: int
    n: int
    k: int
    l: int
    a: Matrix  # (M, K): FP4 or FP8 with `sfa`; FP8, bf16 or fp16 without
    b: Matrix  # (N, K): FP4 or FP8 with `sfb`; FP8 without, if A is unscaled FP8 too
    d: Matrix  # (M, N): FP4 only with `sfd`, and then row-major
    sfa: Scales | None = None
    sfb: Scales | None = None
    c: Matrix | None = None
    grad: Matrix | None = None
    d_col: Matrix | None = None
    sfd: Scales | None = None  # padding is written finite
    sfd_col: Scales | None = None  # N rows, blocks along M
    prob: Vector | None = None
    alpha: Vector | None = None
    a_scale: Vector | None = None
    b_scale: Vector | None = None
    bias: Vector | None = None
    norm_const: Vector | None = None  # one value
    d_scale: Vector | None = None  # one value
    group_rows: Vector | None = None  # int32, along `batch_stride`
    amax: Vector | None = None  # one value, or with a `batch_stride` one for each expert
    dprob: Vector | None = None
    activation: Activation = "srelu"
    grouping: Grouping = "dense"
    expected_m: int | None = None  # the usual row count of a masked batch; a hint for cost models
    exact: bool = False  # forbids FP8 tensor cores whose partial sums are narrower than fp32

    @property
    def row_batches(self) -> int:
        """The batch size of whatever is indexed by row: A, C, D, prob."""
        return 1 if self.grouping == "contiguous" else self.l

    @property
    def typical_m(self) -> int:
        """The rows that one batch of B usually meets."""
        if self.grouping == "contiguous":
            return ceil_div(self.m, max(self.l, 1))
        return self.m if self.expected_m is None else min(self.expected_m, self.m)

    @property
    def format_name(self) -> str:
        """The format of the weights, as configs and the command line spell it."""
        return "fp8" if self.sfb is None else format_of(self.b, self.sfb).name


class Tensors(NamedTuple):
    """The memory of one call. Only a tensor's address and storage count: the Problem says how to read it."""

    a: torch.Tensor
    b: torch.Tensor
    d: torch.Tensor
    sfa: torch.Tensor | None = None
    sfb: torch.Tensor | None = None
    c: torch.Tensor | None = None
    grad: torch.Tensor | None = None
    d_col: torch.Tensor | None = None
    sfd: torch.Tensor | None = None
    sfd_col: torch.Tensor | None = None
    prob: torch.Tensor | None = None
    alpha: torch.Tensor | None = None
    a_scale: torch.Tensor | None = None
    b_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    norm_const: torch.Tensor | None = None
    d_scale: torch.Tensor | None = None
    group_rows: torch.Tensor | None = None
    amax: torch.Tensor | None = None
    dprob: torch.Tensor | None = None


def format_of(matrix: Matrix, scales: Scales) -> BlockFormat:
    wanted = (matrix.element, scales.element, scales.block)
    return next(each for each in FORMATS.values() if (each.element, each.scale, each.block) == wanted)
