"""Element formats: how one number is stored."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Element:
    """A number format. `decode` and `encode` pack along the last axis."""

    name: str
    dtype: torch.dtype = field(repr=False, compare=False)
    bits: int = field(repr=False, compare=False)
    largest: float = field(repr=False, compare=False)

    @property
    def packing(self) -> int:
        """Counts the values in one torch element."""
        return 2 if self.bits == 4 else 1

    def decode(self, stored: torch.Tensor) -> torch.Tensor:
        """Returns the fp32 values of `stored`, exactly."""
        if self.bits != 4:
            return stored.view(self.dtype).float()
        pairs = stored.view(torch.uint8)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
        # With its bits placed so, a code reads in fp16 as its value over 2^14.
        codes = codes.to(torch.int16)
        return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2.0**14

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """Rounds to nearest even. FP8 and FP4 saturate; FP4 has no NaN and stores 6 for it."""
        if self.bits > 8:
            return values.to(self.dtype)
        values = values.clamp(-self.largest, self.largest)
        if self.bits == 8:
            # One NaN whatever its sign, as the GPU's conversion gives.
            return values.to(self.dtype).view(torch.uint8).masked_fill(values.isnan(), 0x7F).view(self.dtype)
        values = values.nan_to_num(self.largest)
        size = values.abs()
        # The spacing is 0.5 below 2, then 1 below 4, then 2, so the code is the least of three lines.
        codes = (size * 2).round_().clamp_(max=size.round().add_(2)).clamp_(max=(size / 2).round_().add_(4))
        codes = codes.to(torch.int16).to(torch.uint8).add_(values.signbit().view(torch.uint8), alpha=8)
        return torch.add(codes[..., 0::2], codes[..., 1::2], alpha=16).view(self.dtype)


def _float(name: str, dtype: torch.dtype) -> Element:
    return Element(name, dtype, 8 * dtype.itemsize, torch.finfo(dtype).max)


E2M1 = Element("e2m1", torch.float4_e2m1fn_x2, 4, 6.0)
E4M3 = _float("e4m3", torch.float8_e4m3fn)
E5M2 = _float("e5m2", torch.float8_e5m2)
E8M0 = _float("e8m0", torch.float8_e8m0fnu)
BF16 = _float("bf16", torch.bfloat16)
FP16 = _float("fp16", torch.float16)
FP32 = _float("fp32", torch.float32)
INT32 = Element("int32", torch.int32, 32, 2**31 - 1)
INT64 = Element("int64", torch.int64, 64, 2**63 - 1)  # of expert ids and addresses

ELEMENTS = {element.dtype: element for element in (E2M1, E4M3, E5M2, E8M0, BF16, FP16, FP32, INT32, INT64)}
ELEMENTS[torch.uint8] = E2M1

# Families of torch dtypes.
FP4 = (torch.uint8, E2M1.dtype)
FP8 = (E4M3.dtype, E5M2.dtype)
HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)
