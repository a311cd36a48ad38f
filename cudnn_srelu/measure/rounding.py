"""Rounds operands in plain torch, as `kernels/staging.py` and `kernels/rounding.py` do under `allow_fp8`."""

import torch

from cudnn_srelu.formats import E2M1, E4M3, E5M2, FORMATS, BlockScaledTensor, Element
from cudnn_srelu.formats.tensor import row_major_scales


def rounded_rows(values: torch.Tensor) -> torch.Tensor:
    """Rounds each row to E4M3, under the least power of two that clips none of it."""
    peaks = values.abs().amax(dim=-1, keepdim=True).double()
    units = (peaks / E4M3.largest).log2().ceil().clamp(min=-126).exp2()
    return _rounded(values, units.float(), E4M3).to(values.dtype)


def rounded_weights(matrix: BlockScaledTensor) -> torch.Tensor:
    """Returns a matrix's fp32 values, once each code times its block's scale has been rounded to FP8."""
    format = FORMATS[matrix.format]
    scales = row_major_scales(matrix)
    values = format.decode(matrix.data.permute(2, 0, 1), scales)
    if format.scale == E4M3:
        values = _rounded(values, 8.0, E4M3)
    else:
        largest = format.scale.decode(scales).amax(dim=-1, keepdim=True)
        units, element = (largest / 2**13, E5M2) if format.element == E2M1 else (largest, format.element)
        values = _rounded(values, units, element)
    return (values * matrix.global_scale.reshape(-1, 1, 1)).reshape(matrix.shape)


def _rounded(values: torch.Tensor, units: torch.Tensor | float, element: Element) -> torch.Tensor:
    return (values.float() / units).to(element.dtype).float() * units
