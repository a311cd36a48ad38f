"""A plain A of shape `(..., K)` against one B: its leading axes become the rows of one GEMM, and come back after it."""

from dataclasses import replace
from typing import Any

import torch

from cudnn_srelu.dispatch.arguments import check_tensor
from cudnn_srelu.errors import refuse
from cudnn_srelu.formats import BlockScaledTensor
from cudnn_srelu.formats.tensor import row_major_scales


def is_one_matrix(b: Any) -> bool:
    return not b.batched if isinstance(b, BlockScaledTensor) else isinstance(b, torch.Tensor) and b.ndim == 2


def as_rows(a: torch.Tensor, prob: Any, a_scale: Any, out_format: str | None) -> tuple[torch.Tensor, Any, Any]:
    """Returns A, `prob` and `a_scale` by row. Nothing is copied where the strides allow a view."""
    if not torch.compiler.is_compiling():
        check_tensor("a", a)  # before a reshape can read it
    if a.ndim == 0 or (out_format is not None and a.ndim != 3):
        needed = "(..., K)" if out_format is None else "(M, K) or (L, M, K), as the BlockScaledTensor of out_format is"
        raise ValueError(f"a has shape {tuple(a.shape)}; it must be {needed}")
    leading = tuple(a.shape[:-1])
    if isinstance(prob, torch.Tensor):
        prob = _flattened("prob", prob, [leading])
    if isinstance(a_scale, torch.Tensor):
        by_row = [leading, (*leading, 1), (*leading[:-1], 1, *leading[-1:])]
        a_scale = a_scale.reshape(()) if a_scale.numel() == 1 else _flattened("a_scale", a_scale, by_row)
    return a.flatten(0, -2) if leading else a[None], prob, a_scale


def _flattened(name: str, values: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor:
    if not any(values.shape == shape for shape in shapes):
        refuse(name, f"of shape {tuple(values.shape)}", f"{shapes[0]}, a value for each row of a")
    if not torch.compiler.is_compiling():
        check_tensor(name, values)
    return values.flatten()


def with_leading_axes(result: Any, leading: torch.Size) -> Any:
    if not isinstance(result, BlockScaledTensor):
        return result.view(*leading, result.shape[1])
    if leading[0] == 1:
        return replace(result, batched=True)
    # Each batch's scales start on an atom of their own.
    data, scales = result.data.view(torch.uint8)[..., 0], row_major_scales(result).view(torch.uint8)[0]
    parts = data.unflatten(0, leading), scales.unflatten(0, leading), result.global_scale
    return BlockScaledTensor.from_row_major(*parts, result.format)
