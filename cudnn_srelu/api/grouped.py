"""NVIDIA's grouped GEMM + sReLU wrapper, for experts whose rows follow one another."""

from typing import Any

import torch
from torch import Tensor

from cudnn_srelu.api.call import Entry
from cudnn_srelu.api.mirror import OPTIONS_SCHEMA, TupleDict, roles, rules
from cudnn_srelu.api.ops import Operation
from cudnn_srelu.api.spellings import as_dtype
from cudnn_srelu.api.validation import FP8

_WRAPPER = Operation(
    "grouped_gemm_srelu_wrapper",
    Entry(
        roles("{}_tensor", "a b sfa sfb alpha bias norm_const prob", padded_offsets="group_rows"),
        roles("{}_dtype", "c d") | roles("{}_tensor", "d_col amax", sfd_row_tensor="sfd", sfd_col_tensor="sfd_col"),
        ("a", "b", "sfa", "sfb", "alpha", "prob", "group_rows"),
        rules,
    ),
    OPTIONS_SCHEMA,
)


def grouped_gemm_srelu_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor | None = None,
    sfa_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    padded_offsets: Tensor | None = None,
    alpha_tensor: Tensor | None = None,
    bias_tensor: Tensor | None = None,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: Any = None,
    b_major: str = "k",
    norm_const_tensor: Tensor | None = None,
    prob_tensor: Tensor | None = None,
    acc_dtype: Any = None,
    c_dtype: Any = None,
    d_dtype: Any = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    tanh_clamp_scale: float | None = None,
    current_stream: Any = None,
) -> TupleDict:
    """`C = alpha[e] * Â B̂[e]ᵀ + bias[e]` and `D = prob * relu(C)²`, where expert `e` ends at `padded_offsets[e]`.

    A is `(M, K, 1)`, B `(N, K, experts)`, bias `(N, experts)` and prob `(M, 1, 1)`. Offsets need no padding, except
    that column-wise scales need multiples of `sf_vec_size`. Rows past the last offset are not written.

    Returns `c_tensor`, `d_tensor`, `d_col_tensor`, `amax_tensor`, `sfd_row_tensor` and `sfd_col_tensor`: amax,
    `(experts, 1)`, unless D is FP8, and the column-wise copy and both scales if it is.

    `n`, `b_dtype` and `b_major` describe pointer arrays, and `m_aligned` and `use_dynamic_sched` tune NVIDIA's
    kernel: they have no effect.
    """
    c_dtype = torch.bfloat16 if c_dtype is None else as_dtype("c_dtype", c_dtype)
    d_dtype = torch.bfloat16 if d_dtype is None else as_dtype("d_dtype", d_dtype)
    acc_dtype = torch.float32 if acc_dtype is None else as_dtype("acc_dtype", acc_dtype)
    quantized = d_dtype in FP8
    if b_ptrs is not None or sfb_ptrs is not None:
        name = "sfb_ptrs" if b_ptrs is None else "b_ptrs"
        raise NotImplementedError(f"{name} is not supported; stack the experts in b_tensor and sfb_tensor")
    if tanh_clamp_scale is not None:
        raise NotImplementedError("tanh_clamp_scale is not supported; the activation is the plain squared ReLU")
    if discrete_col_sfd and quantized:
        raise NotImplementedError("discrete_col_sfd is not supported; sfd_col_tensor is one array for all experts")
    scale_dtype = getattr(sfa_tensor, "dtype", None)
    side_outputs = (d_dtype, None, scale_dtype, scale_dtype) if quantized else (None, torch.float32, None, None)
    operands = (a_tensor, b_tensor, sfa_tensor, sfb_tensor)
    c, d, d_col, amax, sfd_row, sfd_col = _WRAPPER(
        (*operands, alpha_tensor, bias_tensor, norm_const_tensor, prob_tensor, padded_offsets),
        (c_dtype, d_dtype, *side_outputs),
        (cd_major, acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size, vector_f32, None),
        1.0,
        current_stream,
    )
    return TupleDict(
        c_tensor=c, d_tensor=d, d_col_tensor=d_col, amax_tensor=amax, sfd_row_tensor=sfd_row, sfd_col_tensor=sfd_col
    )
