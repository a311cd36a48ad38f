"""NVIDIA's dense GEMM + sReLU API."""

from typing import Any

import torch
from torch import Tensor

from cudnn_srelu.api.nvidia.mirror import MirroredOp, TupleDict, argument_names, class_entries, side_outputs
from cudnn_srelu.api.nvidia.rules import OPTIONS_SCHEMA, Options, pair, rules
from cudnn_srelu.dispatch.arguments import as_dtype, split_alpha
from cudnn_srelu.dispatch.gemm_entry import GemmEntry
from cudnn_srelu.dispatch.ops import Operation

_NAMES = argument_names("{}_tensor", c="c_dtype", d="d_dtype")
_REQUIRED = ("a", "b", "sfa", "sfb", "prob")
_WRAPPER = Operation("gemm_srelu_wrapper", GemmEntry(lambda _: _NAMES, _REQUIRED, rules), Options, OPTIONS_SCHEMA)


def gemm_srelu_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor,
    sfa_tensor: Tensor,
    sfb_tensor: Tensor,
    prob_tensor: Tensor,
    alpha: float | Tensor = 1.0,
    c_major: str = "n",
    c_dtype: Any = torch.bfloat16,
    d_dtype: Any = torch.bfloat16,
    acc_dtype: Any = torch.float32,
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    norm_const_tensor: Tensor | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    stream: Any = None,
    *,
    masked_m: Tensor | None = None,
    expected_m: int | None = None,
) -> TupleDict:
    """`C = alpha * Â B̂ᵀ` and `D = prob * relu(C)²`, for A `(M, K, L)`, B `(N, K, L)` and prob `(M, 1, L)`.

    Returns `c_tensor`, `d_tensor`, `amax_tensor` (for FP4 operands) and `sfd_tensor` (for an FP8 D).
    With `masked_m`, int32 `(L,)`, only that many rows of each batch are computed; `expected_m` is its usual value.
    """
    alpha, alpha_tensor = split_alpha(alpha)
    d_dtype = as_dtype("d_dtype", d_dtype)
    acc_dtype = as_dtype("acc_dtype", acc_dtype)
    tensors = {
        "a": a_tensor,
        "b": b_tensor,
        "sfa": sfa_tensor,
        "sfb": sfb_tensor,
        "prob": prob_tensor,
        "norm_const": norm_const_tensor,
        "alpha": alpha_tensor,
        "group_rows": masked_m,
    }
    outputs = {"c": as_dtype("c_dtype", c_dtype), "d": d_dtype, **side_outputs(a_tensor, sfa_tensor, d_dtype)}
    grouping = "dense" if masked_m is None else "masked"
    options = Options(
        c_major, acc_dtype, pair(mma_tiler_mn), pair(cluster_shape_mn), sf_vec_size, vector_f32, grouping, expected_m
    )
    result = _WRAPPER(tensors, outputs, options, {"alpha": alpha}, stream).get
    return TupleDict(c_tensor=result("c"), d_tensor=result("d"), amax_tensor=result("amax"), sfd_tensor=result("sfd"))


class GemmSreluSm100(MirroredOp):
    """Runs `gemm_srelu_wrapper_sm100` into the caller's outputs. `execute` takes any sizes, in the samples' dtypes."""

    _SAMPLES, _ARGUMENTS = class_entries((*_REQUIRED, "c", "d"))

    def __init__(
        self,
        sample_a: Tensor,
        sample_b: Tensor,
        sample_c: Tensor,
        sample_d: Tensor,
        sample_sfa: Tensor,
        sample_sfb: Tensor,
        sample_prob: Tensor,
        sample_sfd: Tensor | None = None,
        sample_amax: Tensor | None = None,
        sample_norm_const: Tensor | None = None,
        alpha: float | Tensor = 1.0,
        acc_dtype: Any = torch.float32,
        mma_tiler_mn: tuple[int, int] = (256, 256),
        cluster_shape_mn: tuple[int, int] | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
    ) -> None:
        samples = {
            "a": sample_a,
            "b": sample_b,
            "c": sample_c,
            "d": sample_d,
            "sfa": sample_sfa,
            "sfb": sample_sfb,
            "prob": sample_prob,
            "sfd": sample_sfd,
            "amax": sample_amax,
            "norm_const": sample_norm_const,
        }
        super().__init__(
            samples, alpha, Options("n", acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size, vector_f32)
        )

    def execute(
        self,
        a_tensor: Tensor,
        b_tensor: Tensor,
        c_tensor: Tensor,
        d_tensor: Tensor,
        sfa_tensor: Tensor,
        sfb_tensor: Tensor,
        prob_tensor: Tensor,
        sfd_tensor: Tensor | None = None,
        amax_tensor: Tensor | None = None,
        norm_const_tensor: Tensor | None = None,
        alpha: float | Tensor | None = None,
        current_stream: Any = None,
        *,
        masked_m: Tensor | None = None,
        expected_m: int | None = None,
    ) -> None:
        """Write C, D, and SFD and amax where given. `alpha` defaults to the constructor's."""
        tensors = {
            "a": a_tensor,
            "b": b_tensor,
            "c": c_tensor,
            "d": d_tensor,
            "sfa": sfa_tensor,
            "sfb": sfb_tensor,
            "prob": prob_tensor,
            "sfd": sfd_tensor,
            "amax": amax_tensor,
            "norm_const": norm_const_tensor,
            "group_rows": masked_m,
        }
        if masked_m is None and expected_m is None:
            self._execute(tensors, alpha, current_stream)
        else:
            grouping = "dense" if masked_m is None else "masked"
            self._execute(tensors, alpha, current_stream, grouping=grouping, expected_m=expected_m)
