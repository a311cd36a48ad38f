"""Number formats, scale layouts, and quantization in plain torch."""

from cudnn_srelu.formats.blocks import FORMATS, BlockFormat, block_format, ceil_div, round_up
from cudnn_srelu.formats.elements import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    ELEMENTS,
    FLOATS,
    FP4,
    FP8,
    FP16,
    FP32,
    HALF,
    INT32,
    INT64,
    Element,
)
from cudnn_srelu.formats.scale_layout import swizzle, swizzled_shape, swizzled_strides, unswizzle
from cudnn_srelu.formats.tensor import BlockScaledTensor

__all__ = [
    "BF16",
    "E2M1",
    "E4M3",
    "E5M2",
    "E8M0",
    "ELEMENTS",
    "FLOATS",
    "FORMATS",
    "FP4",
    "FP8",
    "FP16",
    "FP32",
    "HALF",
    "INT32",
    "INT64",
    "BlockFormat",
    "BlockScaledTensor",
    "Element",
    "block_format",
    "ceil_div",
    "round_up",
    "swizzle",
    "swizzled_shape",
    "swizzled_strides",
    "unswizzle",
]
