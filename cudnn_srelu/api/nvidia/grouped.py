"""NVIDIA's grouped GEMM + sReLU API, for experts whose rows follow one another."""

from typing import Any

import torch
from torch import Tensor

from cudnn_srelu.api.nvidia.experts import (
    OPTIONS_SCHEMA,
    REQUIRED,
    GroupedOp,
    GroupedOptions,
    as_packed,
    grouped_class_entries,
    grouped_names,
    grouped_options,
    grouped_rules,
    pointed_to,
)
from cudnn_srelu.api.nvidia.mirror import TupleDict
from cudnn_srelu.dispatch.arguments import as_dtype
from cudnn_srelu.dispatch.gemm_entry import GemmEntry
from cudnn_srelu.dispatch.ops import Operation
from cudnn_srelu.formats import FP8

_NAMES = grouped_names(c="c_dtype", d="d_dtype")
_WRAPPER = Operation(
    "grouped_gemm_srelu_wrapper", GemmEntry(lambda _: _NAMES, REQUIRED, grouped_rules), GroupedOptions, OPTIONS_SCHEMA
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
    With `tanh_clamp_scale=s`, `D = prob * (s * tanh(relu(C) / s))²`.

    Returns `c_tensor`, `d_tensor`, `d_col_tensor`, `amax_tensor`, `sfd_row_tensor` and `sfd_col_tensor`: amax,
    `(experts, 1)`, unless D is FP8, and the column-wise copy and both scales if it is.

    In place of `b_tensor` and `sfb_tensor`, `b_ptrs` and `sfb_ptrs` may hold each expert's addresses. `n`, `b_dtype`
    and `b_major` then describe its weights. `discrete_col_sfd` gives each expert column-wise scales of its own, and
    needs offsets that are multiples of 128. `m_aligned` and `use_dynamic_sched` tune NVIDIA's kernel, and not ours.
    """
    c_dtype = torch.bfloat16 if c_dtype is None else as_dtype("c_dtype", c_dtype)
    d_dtype = torch.bfloat16 if d_dtype is None else as_dtype("d_dtype", d_dtype)
    hints = mma_tiler_mn, cluster_shape_mn, vector_f32
    weights = ((n,), b_dtype, b_major) if b_tensor is None and b_ptrs is not None else None
    options, scalars = grouped_options(
        cd_major, acc_dtype, hints, sf_vec_size, discrete_col_sfd, tanh_clamp_scale, weights
    )
    a_tensor, b_tensor = as_packed(a_tensor, b_tensor, sfa_tensor, sf_vec_size)
    tensors = {
        "a": a_tensor,
        "b": b_tensor,
        "sfa": sfa_tensor,
        "sfb": sfb_tensor,
        "b_ptrs": b_ptrs,
        "sfb_ptrs": sfb_ptrs,
        "alpha": alpha_tensor,
        "bias": bias_tensor,
        "norm_const": norm_const_tensor,
        "prob": prob_tensor,
        "group_rows": padded_offsets,
    }
    outputs = {"c": c_dtype, "d": d_dtype}
    if d_dtype in FP8:
        scale_dtype = getattr(sfa_tensor, "dtype", None)
        outputs |= {"d_col": d_dtype, "sfd": scale_dtype, "sfd_col": scale_dtype}
    else:
        outputs["amax"] = torch.float32
    result = _WRAPPER(tensors, outputs, options, scalars, current_stream).get
    return TupleDict(
        c_tensor=result("c"),
        d_tensor=result("d"),
        d_col_tensor=result("d_col"),
        amax_tensor=result("amax"),
        sfd_row_tensor=result("sfd"),
        sfd_col_tensor=result("sfd_col"),
    )


class GroupedGemmSreluSm100(GroupedOp):
    """Runs `grouped_gemm_srelu_wrapper_sm100` into the caller's outputs.

    For weights behind pointers, give `num_experts`, `b_shape = (N, K)` and `b_dtype` in place of B's samples.
    """

    _SAMPLES, _ARGUMENTS = grouped_class_entries(("c", "d"), d="d")

    def __init__(
        self,
        sample_a: Tensor,
        sample_b: Tensor | None = None,
        sample_c: Tensor | None = None,
        sample_d: Tensor | None = None,
        sample_sfa: Tensor | None = None,
        sample_sfb: Tensor | None = None,
        sample_padded_offsets: Tensor | None = None,
        sample_alpha: Tensor | None = None,
        sample_d_col: Tensor | None = None,
        sample_bias: Tensor | None = None,
        num_experts: int | None = None,
        b_shape: tuple[int, ...] | None = None,
        b_dtype: Any = None,
        sample_sfd_row: Tensor | None = None,
        sample_sfd_col: Tensor | None = None,
        sample_amax: Tensor | None = None,
        sample_norm_const: Tensor | None = None,
        sample_prob: Tensor | None = None,
        acc_dtype: Any = None,
        mma_tiler_mn: tuple[int, int] = (256, 256),
        cluster_shape_mn: tuple[int, int] | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        b_major: str = "k",
        use_dynamic_sched: bool = False,
        tanh_clamp_scale: float | None = None,
    ) -> None:
        samples = {
            "a": sample_a,
            "b": sample_b,
            "c": sample_c,
            "d": sample_d,
            "sfa": sample_sfa,
            "sfb": sample_sfb,
            "group_rows": sample_padded_offsets,
            "alpha": sample_alpha,
            "d_col": sample_d_col,
            "bias": sample_bias,
            "sfd": sample_sfd_row,
            "sfd_col": sample_sfd_col,
            "amax": sample_amax,
            "norm_const": sample_norm_const,
            "prob": sample_prob,
        }
        hints = mma_tiler_mn, cluster_shape_mn, vector_f32
        weights = pointed_to(samples, num_experts, b_shape, b_dtype, b_major)
        options = grouped_options("n", acc_dtype, hints, sf_vec_size, discrete_col_sfd, tanh_clamp_scale, weights)
        super().__init__(samples, num_experts, *options)

    def execute(
        self,
        a_tensor: Tensor,
        sfa_tensor: Tensor,
        padded_offsets: Tensor,
        alpha_tensor: Tensor,
        c_tensor: Tensor,
        d_tensor: Tensor,
        b_tensor: Tensor | None = None,
        sfb_tensor: Tensor | None = None,
        bias_tensor: Tensor | None = None,
        b_ptrs: Tensor | None = None,
        sfb_ptrs: Tensor | None = None,
        d_col_tensor: Tensor | None = None,
        sfd_row_tensor: Tensor | None = None,
        sfd_col_tensor: Tensor | None = None,
        amax_tensor: Tensor | None = None,
        norm_const_tensor: Tensor | None = None,
        prob_tensor: Tensor | None = None,
        current_stream: Any = None,
    ) -> None:
        """Write C, D and amax where given; for an FP8 D, also its column-wise copy and both sets of scales."""
        tensors = {
            "a": a_tensor,
            "sfa": sfa_tensor,
            "group_rows": padded_offsets,
            "alpha": alpha_tensor,
            "c": c_tensor,
            "d": d_tensor,
            "b": b_tensor,
            "sfb": sfb_tensor,
            "bias": bias_tensor,
            "b_ptrs": b_ptrs,
            "sfb_ptrs": sfb_ptrs,
            "d_col": d_col_tensor,
            "sfd": sfd_row_tensor,
            "sfd_col": sfd_col_tensor,
            "amax": amax_tensor,
            "norm_const": norm_const_tensor,
            "prob": prob_tensor,
        }
        self._run_grouped(tensors, current_stream)
