"""The one validator: from the layouts of a call's tensors to a Problem, or to a refusal that names the argument.

Nothing here sees a tensor, so that the outcome can be cached by layout.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

import torch

from cudnn_srelu.formats import E2M1, E4M3, E5M2, ELEMENTS, ceil_div, round_up, swizzled_shape, swizzled_strides
from cudnn_srelu.problem import Activation, Grouping, Matrix, Problem, Scales, Vector

FP4 = (torch.uint8, E2M1.dtype)
FP8 = (E4M3.dtype, E5M2.dtype)
HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)

_MATRICES = ("a", "b", "c", "d", "d_col", "grad")
# The axes of each scale tensor's rows and blocks.
_SCALES = {"sfa": ("M", "K"), "sfb": ("N", "K"), "sfd": ("M", "N"), "sfd_col": ("N", "M")}
_UNPERMUTED_TO_SIX_AXES = (3, 4, 1, 5, 2, 0)
_ROW_MAJOR_PADDING = 16


class Layout(NamedTuple):
    """All that matters about a tensor but its address and content."""

    name: str  # as the caller knows it
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # the address modulo 16

    @property
    def alignment(self) -> int:
        return self.misalignment & -self.misalignment or 16


# By the name of the field in Problem and Tensors.
Layouts = Mapping[str, Layout]
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Contract:
    """How one entry point wants its tensors read. Dtypes and options have been checked by then.

    `forms` has the shapes that each tensor may take, an axis a letter: "M1L" is (M, 1, L). A tensor is shared
    along any axis that its form lacks. Operands and outputs take the first form.
    """

    forms: Mapping[str, Sequence[str]]
    blocks: Mapping[str, int]  # for each scale tensor
    activation: Activation = "srelu"
    grouping: Grouping = "dense"
    expected_m: int | None = None
    column_major: bool = False  # of the outputs that the call allocates
    packed_along_k: bool = False  # known beforehand; otherwise FP4's packed axis is found from the tensors
    ignored: Sequence[str] = ()  # checked, but left out of the Problem


def refuse(name: str, got: object, needed: str) -> NoReturn:
    raise ValueError(f"{name} is {got}; it must be {needed}")


def either(choices: Iterable[object]) -> str:
    *others, last = dict.fromkeys(map(str, choices))
    return f"{', '.join(others)} or {last}" if others else last


def check_choice(name: str, got: object, allowed: Sequence[object], why: str = "") -> None:
    if got not in allowed:
        refuse(name, repr(got), either(map(repr, allowed)) + why)


def check_dtype(layout: Layout | None, allowed: Sequence[torch.dtype], why: str = "") -> None:
    if layout is not None:
        check_choice(layout.name, layout.dtype, allowed, why)


def checked_expected_m(expected_m: Any, masked: bool) -> int | None:
    if expected_m is None:
        return None
    if isinstance(expected_m, bool) or not isinstance(expected_m, Integral | torch.SymInt) or expected_m < 0:
        refuse("expected_m", repr(expected_m), "a count of rows")
    if not masked:
        raise ValueError("expected_m was given without masked_m, whose usual value it is")
    return torch.sym_max(torch.sym_int(expected_m), 1)


class _Reading(NamedTuple):
    """One way to understand an operand's shape."""

    rows: int
    k: int
    column_major: bool


class Geometry:
    """A call's sizes, and the layouts of the outputs that it allocates.

    Sizes may be symbolic: this is all that torch's compiler runs, and it compares as few of them as it can.
    """

    def __init__(self, contract: Contract, given: Layouts) -> None:
        self.contract = contract
        readings_of_a, readings_of_b = (self._readings(role, given[role]) for role in "ab")
        self.l = dict(zip(contract.forms["b"][0], given["b"].shape, strict=True)).get("L", 1)
        pairs = list(itertools.product(readings_of_a, readings_of_b))
        a, b = pairs[0] if len(pairs) == 1 else max(pairs, key=lambda pair: self._agreement(given, *pair))
        self.readings = {"a": a, "b": b}
        self.sizes = {"M": a.rows, "N": b.rows, "K": a.k, "L": self.l, "1": 1}

    def _readings(self, role: str, layout: Layout) -> list[_Reading]:
        """The likeliest first. Only FP4 can have two, where its strides do not show the packed axis."""
        form = self.contract.forms[role][0]
        if len(layout.shape) != len(form):
            raise ValueError(f"{layout.name} has shape {layout.shape}; it must be {_spell(form)}")
        axes = (form.index("M" if role == "a" else "N"), form.index("K"))
        (rows, columns), strides = ([values[axis] for axis in axes] for values in (layout.shape, layout.strides))
        column_major = _is_column_major(rows, columns, *strides)
        if layout.dtype not in FP4:
            return [_Reading(rows, columns, column_major)]
        readings = [_Reading(rows, 2 * columns, False), _Reading(2 * rows, columns, True)]
        if self.contract.packed_along_k:
            return readings[:1]
        if column_major:
            readings.reverse()
        return readings[:1] if rows > 1 and columns > 1 and strides[0 if column_major else 1] == 1 else readings

    def _agreement(self, given: Layouts, a: _Reading, b: _Reading) -> tuple[bool, int]:
        """How well the other tensors' shapes bear out a reading of the operands."""
        sizes = {"M": a.rows, "N": b.rows, "K": a.k}
        agreeing = 0
        for role, layout in given.items():
            if role in _SCALES:
                rows, blocks = self.scale_extent(role, sizes)
                agreeing += layout.shape in _scale_shapes(rows, blocks, self.batches(role))
            elif role not in ("a", "b"):
                axes = zip(self.contract.forms[role][0], layout.shape, strict=False)
                agreeing += all(sizes.get(axis, size) == size for axis, size in axes)
        return bool(a.k == b.k), agreeing

    def scale_extent(self, role: str, sizes: Sizes) -> tuple[int, int]:
        rows, columns = _SCALES[role]
        return sizes[rows], ceil_div(sizes[columns], self.contract.blocks[role])

    def shares_batches(self, role: str) -> bool:
        """Whether all experts use one batch of this tensor, as everything indexed by contiguous rows does."""
        axes = _SCALES.get(role) or self.contract.forms[role][0]
        return self.contract.grouping == "contiguous" and "M" in axes

    def batches(self, role: str) -> int:
        return 1 if self.shares_batches(role) else self.l

    def stored_sizes(self, dtype: torch.dtype, fast_axis: str) -> Sizes:
        return {**self.sizes, fast_axis: self.sizes[fast_axis] // ELEMENTS[dtype].packing}

    def output(self, role: str, name: str, dtype: torch.dtype, device: torch.device) -> Layout:
        if role in _SCALES:
            extent = self.scale_extent(role, self.sizes)
            return Layout(name, swizzled_shape(*extent, self.batches(role)), swizzled_strides(*extent), dtype, device)
        form = self.contract.forms[role][0]
        sizes: Sizes = self.sizes
        fastest_first = list(reversed(range(len(form))))
        if role in _MATRICES:
            order = "MNL1" if self.contract.column_major else "NML1"
            sizes = self.stored_sizes(dtype, order[0])
            fastest_first.sort(key=lambda axis: order.index(form[axis]))
        shape = tuple(sizes[axis] for axis in form)
        strides, stride = [0] * len(form), 1
        for axis in fastest_first:
            strides[axis] = stride
            stride = stride * shape[axis]
        return Layout(name, shape, tuple(strides), dtype, device)


def describe(geometry: Geometry, layouts: Layouts) -> Problem:
    """Check every shape against the sizes. Layouts that differ only where it cannot matter give equal Problems."""
    contract, sizes = geometry.contract, geometry.sizes
    a, b = layouts["a"], layouts["b"]
    for layout in layouts.values():
        if layout.device != a.device:
            refuse(layout.name, f"on {layout.device}", f"on the same device as {a.name}, {a.device}")
    if geometry.readings["b"].k != sizes["K"]:
        raise ValueError(
            f"{b.name} has shape {b.shape}, so K = {geometry.readings['b'].k}; it must have the K of {a.name}, "
            f"which has shape {a.shape}, so K = {sizes['K']}"
        )
    if "L" not in contract.forms["a"][0] and geometry.batches("a") != 1:
        raise ValueError(f"{b.name} has L = {sizes['L']} batches; it must have one, as {a.name} does")
    if "L" in (form := contract.forms["a"][0]) and (batches := a.shape[form.index("L")]) != sizes["L"]:
        raise ValueError(
            f"{a.name} has shape {a.shape}, so L = {batches}; it must have the L of {b.name}, "
            f"which has shape {b.shape}, so L = {sizes['L']}"
        )
    fields: dict[str, Any] = {axis.lower(): sizes[axis] for axis in "MNKL"}
    for role, layout in layouts.items():
        read = _matrix if role in _MATRICES else _scales if role in _SCALES else _vector
        description = read(geometry, role, layout)
        if role not in contract.ignored:
            fields[role] = description
    _check_same_major(fields, layouts, sizes)
    return Problem(activation=contract.activation, grouping=contract.grouping, expected_m=contract.expected_m, **fields)


def _check_same_major(fields: Mapping[str, Any], layouts: Layouts, sizes: Sizes) -> None:
    if "c" in fields and min(sizes["M"], sizes["N"]) > 1 and fields["c"].column_major != fields["d"].column_major:
        c, d = ("m-major" if fields[role].column_major else "n-major" for role in "cd")
        refuse(layouts["d"].name, d, f"in the same layout as {layouts['c'].name}, which is {c}")


def _matrix(geometry: Geometry, role: str, layout: Layout) -> Matrix:
    forms = geometry.contract.forms[role]
    row_axis, column_axis = {"a": ("M", "K"), "b": ("N", "K")}.get(role, ("M", "N"))
    if role in geometry.readings:
        column_major = geometry.readings[role].column_major
        sizes = geometry.stored_sizes(layout.dtype, row_axis if column_major else column_axis)
        strides = _strides_by_axis(layout, forms, sizes)
    else:
        if layout.dtype in FP4 and geometry.sizes["N"] % 2:
            raise ValueError(
                f"{layout.name} packs two values in a byte, so N must be even; it is {geometry.sizes['N']}"
            )
        sizes = geometry.stored_sizes(layout.dtype, "N")
        strides = _strides_by_axis(layout, forms, sizes)
        column_major = layout.dtype not in FP4 and _is_column_major(sizes["M"], sizes["N"], strides["M"], strides["N"])
    order = (row_axis, column_axis, "L") if column_major else (column_axis, row_axis, "L")
    strides = _trusted(strides, {**sizes, "L": geometry.batches(role)}, order)
    batch_stride = 0 if geometry.shares_batches(role) else strides["L"]
    return Matrix(
        ELEMENTS[layout.dtype], (strides[row_axis], strides[column_axis], batch_stride), column_major, layout.alignment
    )


def _scales(geometry: Geometry, role: str, layout: Layout) -> Scales:
    rows, blocks = geometry.scale_extent(role, geometry.sizes)
    batches = geometry.batches(role)
    six_axes, unpermuted, *row_major = _scale_shapes(rows, blocks, batches)
    strides: Any = layout.strides
    if layout.shape in row_major:
        extents = dict(zip("RBL", layout.shape, strict=True))
        trusted = _trusted(dict(zip("RBL", strides, strict=True)), extents, "BRL")
        row, block = trusted["R"], trusted["B"]
        strides = (row, 32 * row, 128 * row, block, 4 * block, trusted["L"])
    elif layout.shape in (six_axes, unpermuted):
        if layout.shape == unpermuted:
            strides = [strides[axis] for axis in _UNPERMUTED_TO_SIX_AXES]
        axes = zip(six_axes, strides, swizzled_strides(rows, blocks), strict=True)
        strides = tuple(stride if size > 1 else usual for size, stride, usual in axes)
    else:
        raise ValueError(
            f"{layout.name} has shape {layout.shape}; for {rows} rows of {blocks} blocks of "
            f"{geometry.contract.blocks[role]} it must be {six_axes}, unpermuted {unpermuted}, "
            f"or row-major {either(row_major)}"
        )
    if geometry.shares_batches(role):
        strides = (*strides[:5], 0)
    padded = layout.shape not in row_major
    return Scales(ELEMENTS[layout.dtype], geometry.contract.blocks[role], strides, padded, layout.alignment)


def _scale_shapes(rows: int, blocks: int, batches: int) -> list[tuple[int, ...]]:
    """Six-axis, unpermuted, row-major, and row-major with padded columns."""
    six_axes = swizzled_shape(rows, blocks, batches)
    unpermuted = (batches, six_axes[2], six_axes[4], 32, 4, 4)
    return [six_axes, unpermuted, (rows, blocks, batches), (rows, round_up(blocks, _ROW_MAJOR_PADDING), batches)]


def _vector(geometry: Geometry, role: str, layout: Layout) -> Vector:
    strides = _strides_by_axis(layout, geometry.contract.forms[role], geometry.sizes)
    along = next((axis for axis in "MN" if axis in strides), None)
    if along is None:
        batch_stride = strides.get("L", 0) if geometry.sizes["L"] > 1 else int("L" in strides)
        return Vector(ELEMENTS[layout.dtype], 0, batch_stride)
    strides = _trusted(strides, geometry.sizes, (along, "L"))
    shared = along == "M" and geometry.contract.grouping == "contiguous"
    return Vector(ELEMENTS[layout.dtype], strides[along], 0 if shared else strides["L"])


def _strides_by_axis(layout: Layout, forms: Sequence[str], sizes: Sizes) -> dict[str, int]:
    shapes = {form: tuple(sizes[axis] for axis in form) for form in forms}
    for form, shape in shapes.items():
        if layout.shape == shape:
            return dict(zip(form, layout.strides, strict=True))
    needed = either(f"{_spell(form)} = {shape}" if form.strip("1") else shape for form, shape in shapes.items())
    raise ValueError(f"{layout.name} has shape {layout.shape}; it must be {needed}")


def _trusted(strides: Mapping[str, int], sizes: Sizes, fastest_first: Iterable[str]) -> dict[str, int]:
    """Replace the arbitrary stride of each size-1 axis by a compact array's. An absent axis has stride 0."""
    trusted, compact = {}, 1
    for axis in fastest_first:
        trusted[axis] = strides.get(axis, 0) if sizes[axis] > 1 else compact
        compact = max(compact, trusted[axis] * sizes[axis])
    return trusted


def _is_column_major(rows: int, columns: int, row_stride: int, column_stride: int) -> bool:
    if columns <= 1 or column_stride == 1:
        return False
    return rows <= 1 or row_stride == 1 or 0 < row_stride < column_stride


def _spell(form: str) -> str:
    return f"({', '.join(form)}{',' * (len(form) == 1)})"
