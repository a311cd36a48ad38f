"""Refusing tensors that come from a user or a file, by name."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cudnn_srelu.errors import refuse
from cudnn_srelu.formats import FLOATS


def check_floats(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        refuse(name, f"a {type(value).__name__}", "a torch tensor")
    if value.dtype not in FLOATS:
        refuse(name, value.dtype, "bfloat16, float16 or float32")


def check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...], why: str = "") -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}{why}")


def check_block_scales(scales: torch.Tensor, name: str) -> None:
    """Refuse E4M3 or E8M0 scales from another library that are NaN or negative."""
    codes = scales.view(torch.uint8)
    bad = codes >= (0x7F if scales.dtype == torch.float8_e4m3fn else 0xFF)
    if bad.any():
        raise ValueError(f"{name} has a NaN or negative scale at {tuple(bad.nonzero()[0].tolist())}")


def check_global_scale(scale: torch.Tensor, name: str) -> None:
    bad = ~(scale.isfinite() & (scale > 0))
    if bad.any():
        raise ValueError(f"{name} holds {scale[bad][0].item()}; a scale must be positive and finite")


def as_rows(
    x: torch.Tensor, width: int, weights_device: torch.device, keeps_batches: bool = False
) -> tuple[torch.Tensor, torch.dtype]:
    """A layer's input as 16-bit `(M, width)`, and the dtype of its result.

    With `keeps_batches` a contiguous `(batch, sequence, width)` stays so, since views cost the host microseconds.
    """
    check_floats("x", x)
    shape, device, given, on_gpu = x.shape, x.device, x.dtype, x.is_cuda
    if not shape or shape[-1] != width:
        raise ValueError(f"x has shape {tuple(shape)}; its last axis must be {width}")
    if device != weights_device or (not on_gpu and x.is_meta):
        if weights_device.type == "meta":
            raise ValueError("the weights are on the meta device; load some with load_state_dict(..., assign=True)")
        raise ValueError(f"x is on {device}; it must be on {weights_device}, with the weights")
    kind = "cuda" if on_gpu else device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else given
    narrow = torch.bfloat16 if dtype == torch.float32 else dtype
    is_kept = len(shape) == 2 or (keeps_batches and len(shape) == 3 and x.is_contiguous())
    rows = x if is_kept else x.reshape(-1, width)
    return rows if given == narrow else rows.to(narrow), dtype


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Say what a refusal is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
