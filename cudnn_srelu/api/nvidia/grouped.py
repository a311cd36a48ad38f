"""NVIDIA's grouped GEMM + sReLU wrapper, for experts whose rows follow one another."""

from typing import Any

import torch
from torch import Tensor

from cudnn_srelu.api.nvidia.mirror import TupleDict, argument_names
from cudnn_srelu.api.nvidia.rules import OPTIONS_SCHEMA, Options, pair, rules
from cudnn_srelu.dispatch.entry import Entry
from cudnn_srelu.dispatch.ops import Operation
from cudnn_srelu.dispatch.spellings import activation_of, as_dtype
from cudnn_srelu.formats import FP8

_NAMES = argument_names(
    "{}_tensor", c="c_dtype", d="d_dtype", sfd="sfd_row_tensor", alpha="alpha_tensor", group_rows="padded_offsets"
)
_REQUIRED = ("a", "b", "sfa", "sfb", "alpha", "prob", "group_rows")
_WRAPPER = Operation("grouped_gemm_srelu_wrapper", Entry(lambda _: _NAMES, _REQUIRED, rules), Options, OPTIONS_SCHEMA)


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
    With `tanh_clamp_scale=s`, `D = prob * (s * tanh(relu(C) / s))²`.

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
    if discrete_col_sfd and quantized:
        raise NotImplementedError("discrete_col_sfd is not supported; sfd_col_tensor is one array for all experts")
    activation, scalars = activation_of(tanh_clamp_scale)
    tensors = {
        "a": a_tensor,
        "b": b_tensor,
        "sfa": sfa_tensor,
        "sfb": sfb_tensor,
        "alpha": alpha_tensor,
        "bias": bias_tensor,
        "norm_const": norm_const_tensor,
        "prob": prob_tensor,
        "group_rows": padded_offsets,
    }
    outputs = {"c": c_dtype, "d": d_dtype}
    if quantized:
        scale_dtype = getattr(sfa_tensor, "dtype", None)
        outputs |= {"d_col": d_dtype, "sfd": scale_dtype, "sfd_col": scale_dtype}
    else:
        outputs["amax"] = torch.float32
    options = Options(
        cd_major,
        acc_dtype,
        pair(mma_tiler_mn),
        pair(cluster_shape_mn),
        sf_vec_size,
        vector_f32,
        "contiguous",
        None,
        activation,
    )
    result = _WRAPPER(tensors, outputs, options, {"alpha": 1.0, **scalars}, current_stream).get
    return TupleDict(
        c_tensor=result("c"),
        d_tensor=result("d"),
        d_col_tensor=result("d_col"),
        amax_tensor=result("amax"),
        sfd_row_tensor=result("sfd"),
        sfd_col_tensor=result("sfd_col"),
    )
