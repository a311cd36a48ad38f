"""A quantized matrix, with everything needed to read it."""

from dataclasses import dataclass, replace

import torch

from cudnn_srelu.formats.blocks import block_format, ceil_div
from cudnn_srelu.formats.scale_layout import unswizzle


@dataclass(frozen=True, eq=False)
class BlockScaledTensor:
    """The values `data * scales * global_scale`, stored as the GEMM takes them.

    Attributes:
        data: k-major `(rows, K, L)`; `(rows, K / 2, L)` for FP4.
        scales: the six-axis swizzled block scales.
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
        moved = {name: getattr(self, name).to(device) for name in ("data", "scales", "global_scale")}
        return replace(self, **moved)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        format = block_format(self.format)
        rows, k = self.shape[-2:]
        values = format.decode(self.data.permute(2, 0, 1), unswizzle(self.scales, rows, ceil_div(k, format.block)))
        values = values.to(torch.promote_types(dtype, torch.float32)) * self.global_scale.reshape(-1, 1, 1)
        return values.to(dtype).reshape(self.shape)
