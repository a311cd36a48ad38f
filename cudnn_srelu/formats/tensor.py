"""A quantized matrix, with everything needed to read it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from cudnn_srelu.errors import either
from cudnn_srelu.formats.blocks import block_format, ceil_div
from cudnn_srelu.formats.memory import check_memory
from cudnn_srelu.formats.scale_layout import TO_SIX_AXES, scale_shapes, swizzle, unswizzle

PICKLE_VERSION = 2

_TENSORS = ("data", "scales", "global_scale")


@dataclass(frozen=True, eq=False)
class BlockScaledTensor:
    """The values `data * scales * global_scale`, stored as the GEMM takes them.

    Attributes:
        data: k-major `(rows, K, L)`; `(rows, K / 2, L)` for FP4.
        scales: the block scales: six-axis and swizzled, that array unpermuted, or row-major `(rows, blocks, L)`.
        global_scale: an fp32 multiplier, `()` or one for each batch, `(L,)`.
        format: the block format's name, such as `"nvfp4"`.
        batched: whether it stands for `(L, rows, K)` rather than `(rows, K)`.
    """

    data: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor
    format: str
    batched: bool = False

    @property
    def shape(self) -> torch.Size:
        """The shape of the values that it stands for."""
        rows, stored, batch = self.data.shape
        k = stored * block_format(self.format).element.packing
        return torch.Size((batch, rows, k) if self.batched else (rows, k))

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> "BlockScaledTensor":
        if isinstance(device, torch.dtype):
            raise ValueError(f"`to` takes a device, not {device}; `dequantize({device})` gives the values")
        moved = {name: getattr(self, name).to(device) for name in _TENSORS}
        return replace(self, **moved)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        check_parts(self)
        values = block_format(self.format).decode(self.data.permute(2, 0, 1), row_major_scales(self))
        values = values.to(torch.promote_types(dtype, torch.float32)) * self.global_scale.reshape(-1, 1, 1)
        return values.to(dtype).reshape(self.shape)

    def __getstate__(self) -> dict[str, Any]:
        """Data and scales go as bytes, since torch cannot unpickle a storage of the narrow types."""
        check_parts(self)
        narrow = {name: tensor for name in ("data", "scales") if (tensor := getattr(self, name)).itemsize == 1}
        as_bytes = {name: tensor.view(torch.uint8) for name, tensor in narrow.items()}
        dtypes = {name: tensor.dtype for name, tensor in narrow.items()}
        return {**vars(self), **as_bytes, "dtypes": dtypes, "version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 1 holds the attributes as they are, and no number."""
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


def check_parts(matrix: BlockScaledTensor) -> None:
    """Before any of them is read, or even viewed."""
    for name in _TENSORS:
        check_memory(name, getattr(matrix, name))


def six_axis_scales(matrix: BlockScaledTensor) -> torch.Tensor:
    """From any of the layouts that a GEMM takes. Only row-major scales are copied."""
    rows, blocks = _scale_extent(matrix)
    six_axes, unpermuted, *row_major = scale_shapes(rows, blocks, matrix.data.shape[2])
    scales, shape = matrix.scales, tuple(matrix.scales.shape)
    if shape == six_axes:
        return scales
    if shape == unpermuted:
        return scales.permute(TO_SIX_AXES)
    if shape in row_major:
        return swizzle(scales[:, :blocks].permute(2, 0, 1))
    raise ValueError(
        f"scales has shape {shape}; for {rows} rows of {blocks} blocks it must be {six_axes}, "
        f"unpermuted {unpermuted}, or row-major {either(row_major)}"
    )


def row_major_scales(matrix: BlockScaledTensor) -> torch.Tensor:
    """`(L, rows, blocks)`, with no padding."""
    return unswizzle(six_axis_scales(matrix), *_scale_extent(matrix))


def _scale_extent(matrix: BlockScaledTensor) -> tuple[int, int]:
    rows, k = matrix.shape[-2:]
    return rows, ceil_div(k, block_format(matrix.format).block)
