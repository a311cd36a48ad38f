"""NVIDIA's dense GEMM + sReLU API."""

from typing import Any

import torch
from torch import Tensor

from cudnn_srelu.api.call import Entry
from cudnn_srelu.api.mirror import OPTIONS_SCHEMA, MirroredOp, TupleDict, class_entries, roles, rules, side_outputs
from cudnn_srelu.api.ops import Operation
from cudnn_srelu.api.spellings import as_dtype, split_alpha

_WRAPPER = Operation(
    "gemm_srelu_wrapper",
    Entry(
        roles("{}_tensor", "a b sfa sfb prob norm_const", alpha="alpha", masked_m="group_rows"),
        roles("{}_dtype", "c d", amax_tensor="amax", sfd_tensor="sfd"),
        ("a", "b", "sfa", "sfb", "prob"),
        rules,
    ),
    OPTIONS_SCHEMA,
)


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
    c, d, amax, sfd = _WRAPPER(
        (a_tensor, b_tensor, sfa_tensor, sfb_tensor, prob_tensor, norm_const_tensor, alpha_tensor, masked_m),
        (as_dtype("c_dtype", c_dtype), d_dtype, *side_outputs(a_tensor, sfa_tensor, d_dtype)),
        (c_major, acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size, vector_f32, expected_m),
        alpha,
        stream,
    )
    return TupleDict(c_tensor=c, d_tensor=d, amax_tensor=amax, sfd_tensor=sfd)


class GemmSreluSm100(MirroredOp):
    """`gemm_srelu_wrapper_sm100` into the caller's outputs. `execute` takes any sizes, in the samples' dtypes."""

    _SAMPLES, _ARGUMENTS = class_entries("a b c d sfa sfb prob sfd amax norm_const", required="a b c d sfa sfb prob")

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
        required = (sample_a, sample_b, sample_c, sample_d, sample_sfa, sample_sfb, sample_prob)
        hints = (acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size, vector_f32)
        super().__init__((*required, sample_sfd, sample_amax, sample_norm_const), alpha, hints)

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
        required = (a_tensor, b_tensor, c_tensor, d_tensor, sfa_tensor, sfb_tensor, prob_tensor)
        tensors = (*required, sfd_tensor, amax_tensor, norm_const_tensor)
        self._execute(tensors, alpha, masked_m, expected_m, current_stream)
