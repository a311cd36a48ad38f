"""Block formats: a run of elements that share one scale."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from cudnn_srelu.formats.elements import E2M1, E4M3, E5M2, E8M0, Element

_SLAB = 1 << 18


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def slabs(batches: int, rows: int, k: int) -> Iterator[tuple[slice, slice]]:
    """The batches and rows of an array, in parts so small that a chain of torch ops on one stays in the CPU's cache."""
    height = max(_SLAB // max(k, 1), 1)
    depth = max(height // max(rows, 1), 1)
    for batch in range(0, batches if k else 0, depth):
        for row in range(0, rows, height):
            yield slice(batch, batch + depth), slice(row, row + height)


@dataclass(frozen=True)
class BlockFormat:
    """Blocks run along the last axis, and the last one may be partial. Scales here are row-major."""

    name: str
    element: Element
    scale: Element
    block: int

    def decode(self, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        values = self.element.decode(data)
        return values * self.scale.decode(scales).repeat_interleave(self.block, dim=-1)[..., : values.shape[-1]]

    def encode(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Data and scales for fp32 `values`, under the smallest scale that clips nothing.

        NaN does not count towards a scale. FP4 cannot store it, so there the block's scale becomes NaN.
        """
        length = values.shape[-1]
        blocks = pad(values, (0, -length % self.block)).unflatten(-1, (ceil_div(length, self.block), self.block))
        codes = self._scale_codes(blocks.abs().nan_to_num(0.0, math.inf).amax(dim=-1))
        if self.element == E2M1:
            codes = codes.masked_fill(blocks.isnan().any(dim=-1), 0xFF if self.scale == E8M0 else 0x7F)
        scales = self.scale.decode(codes)
        inverse = torch.where(scales == 0, 0.0, scales.reciprocal())
        data = self.element.encode((blocks * inverse[..., None]).flatten(-2)[..., :length].contiguous())
        return data, codes.view(self.scale.dtype)

    def _scale_codes(self, peaks: torch.Tensor) -> torch.Tensor:
        """The first scale that reaches each peak, or the last one."""
        finite_codes = torch.arange(0xFF if self.scale == E8M0 else 0x7F, dtype=torch.uint8, device=peaks.device)
        reach = self.scale.decode(finite_codes).double() * self.element.largest
        return torch.bucketize(peaks.double().contiguous(), reach[:-1]).to(torch.uint8)


FORMATS = {
    each.name: each
    for each in (
        BlockFormat("nvfp4", E2M1, E4M3, 16),
        BlockFormat("mxfp4", E2M1, E8M0, 32),
        BlockFormat("mxfp8", E4M3, E8M0, 32),
        BlockFormat("mxfp4_16", E2M1, E8M0, 16),
        BlockFormat("mxfp8_e5m2", E5M2, E8M0, 32),
    )
}


def block_format(name: str) -> BlockFormat:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise ValueError(f"format is {name!r}; it must be one of {', '.join(FORMATS)}")
    return FORMATS[name.lower()]
