"""Block-scaled operands whose values are known exactly."""

from dataclasses import dataclass

import torch

from oracle.memory import matrix, poisoned_scales, scale_index, spread
from oracle.number_formats import CODES, E2M1, FORMATS, NUMBERS, Format, ceil_div, encode


@dataclass
class Operand:
    """A block-scaled matrix, by its codes, which a test may edit."""

    format: Format
    codes: torch.Tensor  # uint8 (L, rows, K)
    scale_codes: torch.Tensor  # uint8 (L, rows, blocks)

    @property
    def values(self):
        element, scale, block = self.format
        scales = spread(CODES[scale][self.scale_codes.long()], block, self.codes.shape[-1])
        return CODES[element][self.codes.long()] * scales

    def data(self, device="cpu", column_major=False, view="compact"):
        codes = self.codes
        if self.format.element == E2M1:
            even, odd = (codes[:, 0::2], codes[:, 1::2]) if column_major else (codes[..., 0::2], codes[..., 1::2])
            codes = even | odd << 4
        return matrix(codes, device, column_major, view).view(self.format.element)

    def scales(self, device="cpu", layout="swizzled"):
        """With NaN in all of their padding."""
        batch, rows, blocks = self.scale_codes.shape
        result = poisoned_scales(rows, blocks, batch, torch.uint8, device, layout)
        staged = result.cpu()
        staged[scale_index(result, batch, rows, blocks)] = self.scale_codes
        return result.copy_(staged).view(self.format.scale)


def operand(format, elements, scales=1.0):
    """From `(L, rows, K)` elements and whatever broadcasts to their `(L, rows, blocks)` scales."""
    format = FORMATS[format]
    shape = (*elements.shape[:2], ceil_div(elements.shape[2], format.block))
    scales = torch.as_tensor(scales, dtype=torch.float64).expand(shape)
    return Operand(format, encode(elements.double(), format.element), encode(scales, format.scale))


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def uniform(*shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).double()


def random_operand(format, rows, k, batch=1, *, seed):
    """Gaussian elements that fill their format, under scales that differ by row and block; values are near 1/2."""
    element, _, block = FORMATS[format]
    spread = NUMBERS[element].largest / 2.5
    exponents = 3 * uniform(batch, rows, ceil_div(k, block), seed=seed + 7919) + 2 * uniform(batch, rows, 1, seed=~seed)
    return operand(format, normal(batch, rows, k, seed=seed) * spread, 2 ** (exponents - 4) / spread)
