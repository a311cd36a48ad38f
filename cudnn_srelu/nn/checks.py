"""Refusing tensors that come from a user or a file, by name."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def check_block_scales(scales: torch.Tensor, name: str) -> None:
    """Refuses E4M3 or E8M0 scales from another library that are NaN or negative."""
    codes = scales.view(torch.uint8)
    bad = codes >= (0x7F if scales.dtype == torch.float8_e4m3fn else 0xFF)
    if bad.any():
        raise ValueError(f"{name} has a NaN or negative scale at {tuple(bad.nonzero()[0].tolist())}")


def check_global_scale(scale: torch.Tensor, name: str) -> None:
    bad = ~(scale.isfinite() & (scale > 0))
    if bad.any():
        raise ValueError(f"{name} holds {scale[bad][0].item()}; a scale must be positive and finite")


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Says what a refusal is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
