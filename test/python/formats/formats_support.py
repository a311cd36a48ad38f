"""Values to quantize, and other views of the result."""

import math
from dataclasses import replace

import torch

from cudnn_srelu.formats import FORMATS


def varied(*shape, dtype=torch.float32, spread=6):
    generator = torch.Generator().manual_seed(sum(shape))
    sizes = torch.randint(-spread, spread, (*shape[:-1], math.ceil(shape[-1] / 16)), generator=generator)
    return (torch.randn(shape, generator=generator) * (2.0**sizes).repeat_interleave(16, -1)[..., : shape[-1]]).to(
        dtype
    )


def awkward():
    """A row each of zeros, ties, subnormals, huge values, infinities and NaN."""
    x = varied(8, 128)
    x[0] = 0
    x[1] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5, -0.0] * 8)
    x[2] *= 1e-41
    x[3] = torch.finfo(torch.float32).max * x[3].sign() * torch.linspace(0, 1, 128)
    x[4, 3], x[4, 70] = math.inf, -math.inf
    x[5, 40] = math.nan
    return x


def stored(tensor):
    return [part.cpu().view(torch.uint8) for part in (tensor.data, tensor.scales, tensor.global_scale.reshape(-1))]


def with_scales(matrix, layout):
    """By the documented index. Padding is NaN."""
    if layout == "unpermuted":
        return replace(matrix, scales=matrix.scales.permute(5, 2, 4, 0, 1, 3))
    rows, blocks = matrix.shape[-2], -(-matrix.shape[-1] // FORMATS[matrix.format].block)
    r, b = torch.arange(rows)[:, None], torch.arange(blocks)
    scales = matrix.scales.view(torch.uint8)[r % 32, r // 32 % 4, r // 128, b % 4, b // 4]
    if layout == "padded row-major":
        scales = torch.nn.functional.pad(scales, (0, 0, 0, -blocks % 16), value=255)
    return replace(matrix, scales=scales.view(matrix.scales.dtype))
