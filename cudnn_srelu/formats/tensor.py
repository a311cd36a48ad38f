"""A quantized matrix, with everything needed to read it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from cudnn_srelu.errors import check_choice, either, refuse
from cudnn_srelu.formats.blocks import BlockFormat, block_format, ceil_div, slabs
from cudnn_srelu.formats.elements import FLOATS
from cudnn_srelu.formats.memory import check_memory
from cudnn_srelu.formats.scale_layout import TO_SIX_AXES, row_major_strides, scale_shapes, swizzle, unswizzle

PICKLE_VERSION = 2

_TENSORS = ("data", "scales", "global_scale")
_DEQUANTIZED = (*FLOATS, torch.float64)


@dataclass(frozen=True, eq=False)
class BlockScaledTensor:
    """The values `data * scales * global_scale`, stored as the GEMM takes them.

    Attributes:
        data: k-major `(rows, K, L)`; `(rows, K / 2, L)` for FP4.
        scales: the block scales: six-axis and swizzled, that array unpermuted, or row-major `(rows, blocks, L)`.
        global_scale: an fp32 multiplier, `()` or one for each batch, `(L,)`. Weights may have one for each row,
            `(L, rows)`.
        format: the block format's name, such as `"nvfp4"`.
        batched: whether it stands for `(L, rows, K)` rather than `(rows, K)`.
    """

    data: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor
    format: str
    batched: bool = False

    @classmethod
    def from_row_major(
        cls, data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | float | None, format: str
    ) -> "BlockScaledTensor":
        """Wraps tensors in a checkpoint's own layout. Contiguous `data` is shared, and no value is looked at.

        Args:
            data: `(rows, K)`, or `(L, rows, K)` for a stack of experts. FP4 has `K / 2` bytes a row.
            scales: `(rows, blocks)` or `(L, rows, blocks)`. Both are uint8, or of the format's own dtypes.
            global_scale: a multiplier: a number, an fp32 tensor with one value or one for each expert, or None for 1.
            format: the block format's name, such as `"nvfp4"`.
        """
        blocks = block_format(format)
        _check_row_major(data, scales, blocks)
        batched = data.ndim == 3
        global_scale = _as_global_scale(global_scale, data.shape[0] if batched else None, data.device)
        data, scales = data.view(torch.uint8), scales.view(torch.uint8)
        if not batched:
            data, scales = data[None], scales[None]
        data = data.contiguous().permute(1, 2, 0).view(blocks.element.dtype)
        return cls(data, swizzle(scales).view(blocks.scale.dtype), global_scale, blocks.name, batched)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values that it stands for."""
        rows, stored, batch = self.data.shape
        k = stored * block_format(self.format).element.packing
        return torch.Size((batch, rows, k) if self.batched else (rows, k))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def is_scaled_by_row(self) -> bool:
        return self.global_scale.shape == (self.data.shape[2], self.data.shape[0])

    def to(self, device: torch.device | str | int) -> "BlockScaledTensor":
        if isinstance(device, torch.dtype):
            raise ValueError(f"`to` takes a device, not {device}; `dequantize({device})` gives the values")
        moved = {name: getattr(self, name).to(device) for name in _TENSORS}
        return replace(self, **moved)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the values, contiguous. On a GPU it is one kernel, whose results are the CPU's."""
        check_parts(self)
        _check_extents(self)
        scale = self.global_scale
        if dtype not in _DEQUANTIZED:
            return self.dequantize().to(dtype)
        if self.is_scaled_by_row or (scale.requires_grad and torch.is_grad_enabled()):
            unscaled = replace(self, global_scale=scale.new_ones(())).dequantize(
                torch.promote_types(dtype, torch.float32)
            )
            factors = scale[..., None] if self.is_scaled_by_row else scale.reshape(-1, 1, 1)
            return (unscaled * (factors if self.batched else factors[0])).to(dtype)
        parts = self.data.view(torch.uint8), self.scales.view(torch.uint8), scale.float()
        values = torch.ops.cudnn_srelu.dequantize.default(*parts, self.format, dtype)
        return values if self.batched else values.view(values.shape[1:])

    def __getstate__(self) -> dict[str, Any]:
        """Pickles data and scales as bytes, since torch cannot unpickle a storage of the narrow types."""
        check_parts(self)
        narrow = {name: tensor for name in ("data", "scales") if (tensor := getattr(self, name)).itemsize == 1}
        as_bytes = {name: tensor.view(torch.uint8) for name, tensor in narrow.items()}
        dtypes = {name: tensor.dtype for name, tensor in narrow.items()}
        return {**vars(self), **as_bytes, "dtypes": dtypes, "version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Reads any version up to ours. Version 1 holds the attributes as they are, and no number."""
        attributes = dict(state)
        if (version := attributes.pop("version", 1)) > PICKLE_VERSION:
            raise ValueError(
                f"this BlockScaledTensor was saved in version {version}, and this release reads up to version "
                f"{PICKLE_VERSION}; upgrade cudnn-srelu"
            )
        for name, dtype in attributes.pop("dtypes", {}).items():
            attributes[name] = attributes[name].view(dtype)
        vars(self).update(attributes)


# Lets `torch.load` build one under its default, `weights_only=True`.
torch.serialization.add_safe_globals([BlockScaledTensor])


def _check_row_major(data: torch.Tensor, scales: torch.Tensor, format: BlockFormat) -> None:
    for name, part, element in (("data", data, format.element), ("scales", scales, format.scale)):
        if not isinstance(part, torch.Tensor):
            refuse(name, f"a {type(part).__name__}", "a torch tensor")
        check_choice(name, part.dtype, (torch.uint8, element.dtype), f" for {format.name}")
        check_memory(name, part)
    if data.ndim not in (2, 3):
        raise ValueError(f"data has shape {tuple(data.shape)}; it must be a matrix, or a stack of them")
    needed = (*data.shape[:-1], ceil_div(data.shape[-1] * format.element.packing, format.block))
    if scales.shape != needed:
        raise ValueError(
            f"scales has shape {tuple(scales.shape)}; for {format.name} data of shape {tuple(data.shape)} it must be "
            f"{needed}: row-major, with no padding"
        )
    if scales.device != data.device:
        refuse("scales", f"on {scales.device}", f"on the same device as data, {data.device}")


def _as_global_scale(scale: torch.Tensor | float | None, experts: int | None, device: torch.device) -> torch.Tensor:
    if not isinstance(scale, torch.Tensor):
        return global_scale_of(1.0 if scale is None else scale, device)
    for_each = experts is not None and scale.ndim > 0 and scale.shape[0] == experts == scale.numel()
    if scale.dtype != torch.float32 or scale.device != device or not (for_each or scale.numel() == 1):
        raise ValueError(
            f"global_scale is {scale.dtype} {tuple(scale.shape)} on {scale.device}; it must be float32 on {device}, "
            f"with one value{'' if experts is None else f' or one for each of {experts} experts'}"
        )
    return scale.reshape(scale.shape[:1] if for_each else ())


def global_scale_of(number: float, device: torch.device) -> torch.Tensor:
    limits = torch.finfo(torch.float32)
    if not isinstance(number, int | float) or not limits.tiny <= number <= limits.max:
        refuse("global_scale", repr(number), "a positive, finite and normal fp32 number")
    return torch.full((), number, dtype=torch.float32, device=device)


def check_parts(matrix: BlockScaledTensor) -> None:
    """Checks that the matrix's tensors still have their memory, before any of them is read or even viewed."""
    for name in _TENSORS:
        check_memory(name, getattr(matrix, name))


def _check_extents(matrix: BlockScaledTensor) -> None:
    """Checks the tensors' shapes, types and devices, which a kernel takes on trust."""
    data, scale = matrix.data, matrix.global_scale
    if data.ndim != 3 or data.itemsize != 1 or not (matrix.batched or data.shape[2] == 1):
        needed = f"(rows, bytes of K, {'L' if matrix.batched else 1}) in a one-byte dtype"
        refuse("data", f"{data.dtype} {tuple(data.shape)}", needed)
    if matrix.scales.itemsize != 1:
        refuse("scales", matrix.scales.dtype, block_format(matrix.format).scale.name)
    if scale.numel() != 1 and scale.numel() != data.shape[2] and not matrix.is_scaled_by_row:
        refuse("global_scale", f"of shape {tuple(scale.shape)}", f"one value, or one for each of {data.shape[2]}")
    for name, part in (("scales", matrix.scales), ("global_scale", scale)):
        if part.device != data.device:
            refuse(name, f"on {part.device}", f"on the same device as data, {data.device}")


def _scales_in_place(matrix: BlockScaledTensor) -> torch.Tensor:
    """Views scales in any layout that a GEMM takes, either with six axes, or row-major `(L, rows, blocks)`."""
    rows, blocks = _scale_extent(matrix)
    six_axes, unpermuted, *row_major = scale_shapes(rows, blocks, matrix.data.shape[2])
    scales, shape = matrix.scales, tuple(matrix.scales.shape)
    if shape == six_axes:
        return scales
    if shape == unpermuted:
        return scales.permute(TO_SIX_AXES)
    if shape in row_major:
        return scales[:, :blocks].permute(2, 0, 1)
    raise ValueError(
        f"scales has shape {shape}; for {rows} rows of {blocks} blocks it must be {six_axes}, "
        f"unpermuted {unpermuted}, or row-major {either(row_major)}"
    )


def six_axis_scales(matrix: BlockScaledTensor) -> torch.Tensor:
    """Returns the scales with six axes. Only row-major ones are copied."""
    scales = _scales_in_place(matrix)
    return scales if scales.ndim == 6 else swizzle(scales)


def scale_strides(matrix: BlockScaledTensor) -> Any:
    """Returns the strides of the six axes, over the scales where they lie."""
    strides = _scales_in_place(matrix).stride()
    return strides if len(strides) == 6 else row_major_strides(strides[1], strides[2], strides[0])


def row_major_scales(matrix: BlockScaledTensor) -> torch.Tensor:
    """Returns the scales as `(L, rows, blocks)`, with no padding."""
    return unswizzle(six_axis_scales(matrix), *_scale_extent(matrix))


def _scale_extent(matrix: BlockScaledTensor) -> tuple[int, int]:
    rows, k = matrix.shape[-2:]
    return rows, ceil_div(k, block_format(matrix.format).block)


def empty_values(
    data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor, format: str, dtype: torch.dtype
) -> torch.Tensor:
    return data.new_empty(BlockScaledTensor(data, scales, global_scale, format, True).shape, dtype=dtype)


def dequantize_in_torch(
    data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor, format: str, dtype: torch.dtype
) -> torch.Tensor:
    values = empty_values(data, scales, global_scale, format, dtype)
    by_row = row_major_scales(BlockScaledTensor(data, scales, global_scale, format, True))
    factors = global_scale.reshape(-1, 1, 1).expand(len(values), 1, 1).to(torch.promote_types(dtype, torch.float32))
    for batches, rows in slabs(*values.shape):
        exact = block_format(format).decode(data.permute(2, 0, 1)[batches, rows], by_row[batches, rows])
        values[batches, rows] = exact * factors[batches]
    return values


# An operator on bytes, which gives `(L, rows, K)`: torch's compiler can generate no code that reads FP4 or E8M0, and
# `api.quantize` can register the GPU's kernel, which lies in a layer above this one.
DEQUANTIZE = "cudnn_srelu::dequantize"
torch.library.define(
    DEQUANTIZE, "(Tensor data, Tensor scales, Tensor global_scale, str format, ScalarType dtype) -> Tensor"
)
torch.library.impl(DEQUANTIZE, "default", dequantize_in_torch)
torch.library.register_fake(DEQUANTIZE, empty_values)
