"""Finds the layouts that a graph's tensors stand for, which undoes `declarations`, or else raises `Misfit`."""

from dataclasses import replace
from typing import Any

import torch

from cudnn_srelu.formats import BF16, ELEMENTS, FORMATS, FP16, FP32, Element, ceil_div
from cudnn_srelu.formats.scale_layout import row_major_strides
from cudnn_srelu.graph.declarations import DATA_TYPE_NAMES, Axes, TensorDeclaration, in_whole_atoms
from cudnn_srelu.problem import Matrix, Scales, Vector

_ELEMENTS = {name: element for element, name in DATA_TYPE_NAMES.items()}


class Misfit(Exception):
    """Says why a node is no part of the fusion."""


def element_of(tensor: Any) -> Element:
    context = tensor.owner().context
    default = (context.intermediate_data_type or torch.float32) if tensor.is_virtual else context.io_data_type
    data_type = tensor.data_type or default
    if (element := element_called(data_type)) is None:
        raise Misfit(f"the data type of {tensor.name!r} is {data_type}")
    return element


def element_called(data_type: Any) -> Element | None:
    """Returns the element for a type of the frontend's or of torch's. Here uint8 is an integer, not packed FP4."""
    if isinstance(data_type, torch.dtype):
        return None if data_type == torch.uint8 else ELEMENTS.get(data_type)
    return _ELEMENTS.get(getattr(data_type, "name", ""))


def declaration_of(tensor: Any, inferred: Axes = (1, 1, 1)) -> TensorDeclaration:
    """Reads a tensor's declaration. An output that was given no dims or strides has the `inferred` dims, row-major."""
    dim = tuple(tensor.dim or inferred)
    stride = tuple(tensor.stride or (dim[-2] * dim[-1], dim[-1], 1))
    if set(dim) == {1}:
        dim = stride = (1, 1, 1)
    if len(dim) != 3 or len(stride) != 3 or tensor.ragged_offset is not None:
        raise Misfit(f"{tensor.name!r} is not a plain tensor of three dimensions")
    swizzled = getattr(tensor.reordering_type, "name", "NONE") == "F8_128x4"
    return TensorDeclaration(element_of(tensor), dim, stride, swizzled)


def broadcasts(declared: TensorDeclaration, size: Axes) -> bool:
    return all(have in (1, want) for have, want in zip(declared.dim, size, strict=True))


def vector_of(declared: TensorDeclaration, size: Axes, may_be_narrow: bool) -> Vector:
    if not broadcasts(declared, size):
        raise Misfit(f"it takes a tensor of dims {list(declared.dim)} where {list(size)} is needed")
    if declared.element not in ((FP32, BF16, FP16) if may_be_narrow else (FP32,)):
        raise Misfit(f"it takes {declared.element.name} values where fp32 is needed")
    batch, row, column = (step * (length > 1) for length, step in zip(declared.dim, declared.stride, strict=True))
    return Vector(declared.element, row or column, batch)


def matrix_of(declared: TensorDeclaration, size: Axes) -> Matrix:
    element, (batch, rows, columns), (batch_step, row_step, column_step), _ = declared
    if (rows, columns) != size[1:] or batch not in (1, size[0]) or declared.swizzled:
        raise Misfit(f"it has a tensor of dims {list(declared.dim)} where a plain {list(size)} is needed")
    column_major = rows > 1 and row_step == 1 and not (columns > 1 and column_step == 1)
    length, step, lines, pitch = (
        (rows, row_step, columns, column_step) if column_major else (columns, column_step, rows, row_step)
    )
    pitch = pitch if lines > 1 else length
    batch_step = batch_step if batch > 1 else pitch * lines * (size[0] == 1)
    packing = element.packing
    if (step != 1 and length > 1) or any(each % packing for each in (length, pitch, batch_step)):
        raise Misfit(f"strides {list(declared.stride)} give {element.name} values no whole, contiguous lines")
    steps = (1, pitch // packing) if column_major else (pitch // packing, 1)
    return Matrix(element, (*steps, batch_step // packing), column_major)


def scales_of(declared: TensorDeclaration, size: Axes, element: Element, block: int) -> Scales:
    batches, rows, columns = size
    wanted = (element, declared.element, block)
    format = next((each for each in FORMATS.values() if (each.element, each.scale, each.block) == wanted), None)
    if format is None:
        raise Misfit(f"no format has {element.name} values with an {declared.element.name} scale for every {block}")
    blocks = ceil_div(columns, block)
    padded = in_whole_atoms(rows, blocks)
    allowed = zip(declared.dim, (1, rows, blocks), (batches, *padded), strict=True)
    if any(size not in sizes for size, *sizes in allowed):
        raise Misfit(f"its scales are not one for each of {rows} rows and {blocks} blocks along the contraction")
    batch_step, row, column = declared.stride
    shared = declared.dim[0] < batches
    if not declared.swizzled:
        strides = row_major_strides(row, column, 0 if shared else batch_step)
        return Scales(format.scale, block, strides, padded=False)
    usual = Scales.swizzled(format, rows, columns)
    if batches == 1 or (declared.dim[1:] != padded and not shared):
        return usual
    return replace(usual, strides=(*usual.strides[:5], 0 if shared else batch_step))
