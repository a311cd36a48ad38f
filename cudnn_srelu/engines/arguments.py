"""A Problem's tensors, in the terms that kernels take."""

from triton.language import constexpr

from cudnn_srelu import problem as described
from cudnn_srelu.engines.compiler import Argument, Multiple, Pointer, hinted
from cudnn_srelu.formats import BF16, E2M1, FP16, FP32, INT32, Element
from cudnn_srelu.kernels.memory import Matrix, Scales, Vector
from cudnn_srelu.problem import Problem, Tensors

SLOTS = {name: slot for slot, name in enumerate(Tensors._fields)}
WORKSPACE = len(SLOTS)
SCALES_OF = {"a": "sfa", "b": "sfb", "d": "sfd", "d_col": "sfd_col"}

_SWIZZLE = (16, 4, None, 1, 512, None)
_POINTEES = {BF16: "bf16", FP16: "fp16", FP32: "fp32", INT32: "i32"}


def pointee(element: Element) -> str:
    return _POINTEES.get(element, "u8")


def stride(value: int) -> Argument:
    return constexpr(value) if value in (0, 1) else hinted(value)


def matrix_argument(
    base: Pointer, matrix: described.Matrix, batches: int, scales: Scales | None = None, in_words: bool = False
) -> Matrix:
    rows, columns, batch = matrix.strides
    if in_words:
        base, rows, batch = Pointer(base.slot, "i32", base.alignment, base.offset), rows // 4, batch // 4
    strides = stride(rows), stride(columns), stride(batch if batches > 1 else 0)
    return Matrix(base, *strides, matrix.element.name, matrix.column_major, in_words, scales)


def scales_argument(base: Pointer, scales: described.Scales, batches: int, is_output: bool = False) -> Scales:
    """An epilogue has the documented layout's fixed strides compiled in, which shortens its address arithmetic."""
    strides = (*scales.strides[:5], scales.strides[5] if batches > 1 else 0)
    arguments = tuple(
        constexpr(value) if is_output and value == fixed else stride(value)
        for value, fixed in zip(strides, _SWIZZLE, strict=True)
    )
    return Scales(base, arguments, scales.element.name, constexpr(scales.block))


def is_in_words(matrix: described.Matrix, columns: int, batches: int, alignment: int = 4) -> bool:
    """Whether FP4 or FP8 rows are whole 32-bit words, each row at a multiple of `alignment` bytes."""
    rows, inner, batch = matrix.strides
    starts = (matrix.alignment, rows, batch if batches > 1 else 0)
    return (
        matrix.element.bits <= 8
        and inner == 1
        and not (matrix.column_major and matrix.element == E2M1)
        and columns * matrix.element.bits % 32 == 0
        and all(start % alignment == 0 for start in starts)
    )


class Arguments:
    """Looks tensors up by their name in the Problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def batches(self, name: str) -> int:
        return self.problem.l if name == "b" else self.problem.row_batches

    def matrix(self, name: str, words: bool = False) -> Matrix | None:
        matrix: described.Matrix | None = getattr(self.problem, name)
        if matrix is None:
            return None
        batches = self.batches(name)
        base = Pointer(SLOTS[name], pointee(matrix.element), matrix.alignment)
        in_words = words and is_in_words(matrix, self.problem.k, batches)
        return matrix_argument(base, matrix, batches, self.scales(name), in_words)

    def scales(self, owner: str) -> Scales | None:
        name = SCALES_OF.get(owner, "")
        scales: described.Scales | None = getattr(self.problem, name, None)
        if scales is None:
            return None
        base = Pointer(SLOTS[name], "u8", scales.alignment)
        return scales_argument(base, scales, self.batches(owner), is_output=owner not in ("a", "b"))

    def vector(self, name: str) -> Vector | None:
        vector: described.Vector | None = getattr(self.problem, name)
        if vector is None:
            return None
        base = Pointer(SLOTS[name], pointee(vector.element), vector.element.bits // 8)
        step = constexpr(vector.stride) if vector.stride in (0, 1) else vector.stride
        return Vector(base, step, vector.batch_stride if self.problem.l > 1 else constexpr(0))

    @property
    def m(self) -> Argument:
        """Without a hint where none helps, so that serving compiles nothing as M changes."""
        problem = self.problem
        vectorized = problem.d.column_major or problem.d_col is not None
        return Multiple(problem.m, 8) if vectorized and problem.m % 8 == 0 else problem.m
