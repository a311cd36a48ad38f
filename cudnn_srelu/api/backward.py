"""NVIDIA's dense GEMM + dsReLU API. What it calls C is an input: the gradient of the forward pass's D."""

from typing import Any

import torch
from torch import Tensor

from cudnn_srelu.api.call import Entry
from cudnn_srelu.api.mirror import OPTIONS_SCHEMA, MirroredOp, TupleDict, class_entries, roles, rules, side_outputs
from cudnn_srelu.api.ops import Operation
from cudnn_srelu.api.spellings import as_dtype, split_alpha

_WRAPPER = Operation(
    "gemm_dsrelu_wrapper",
    Entry(
        roles("{}_tensor", "a b sfa sfb prob norm_const", c_tensor="grad", alpha="alpha"),
        {"d_dtype": "d"} | roles("{}_tensor", "dprob amax sfd"),
        ("a", "b", "grad", "sfa", "sfb", "prob"),
        rules,
    ),
    OPTIONS_SCHEMA,
)


def gemm_dsrelu_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor,
    c_tensor: Tensor,
    sfa_tensor: Tensor,
    sfb_tensor: Tensor,
    prob_tensor: Tensor,
    alpha: float | Tensor = 1.0,
    d_major: str = "n",
    d_dtype: Any = torch.bfloat16,
    acc_dtype: Any = torch.float32,
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    norm_const_tensor: Tensor | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    stream: Any = None,
) -> TupleDict:
    """With `X = alpha * Â B̂ᵀ`: `D = 2 * C * prob * relu(X)`, and `dprob` is the sum over N of `C * relu(X)²`.

    Returns `d_tensor`, `dprob_tensor`, `amax_tensor` (for FP4 operands) and `sfd_tensor` (for an FP8 D).
    """
    alpha, alpha_tensor = split_alpha(alpha)
    d_dtype = as_dtype("d_dtype", d_dtype)
    d, dprob, amax, sfd = _WRAPPER(
        (a_tensor, b_tensor, sfa_tensor, sfb_tensor, prob_tensor, norm_const_tensor, c_tensor, alpha_tensor),
        (d_dtype, torch.float32, *side_outputs(a_tensor, sfa_tensor, d_dtype)),
        (d_major, as_dtype("acc_dtype", acc_dtype), mma_tiler_mn, cluster_shape_mn, sf_vec_size, vector_f32, None),
        alpha,
        stream,
    )
    return TupleDict(d_tensor=d, dprob_tensor=dprob, amax_tensor=amax, sfd_tensor=sfd)


class GemmDsreluSm100(MirroredOp):
    """`gemm_dsrelu_wrapper_sm100` into the caller's outputs. `execute` takes any sizes, in the samples' dtypes."""

    _SAMPLES, _ARGUMENTS = class_entries(
        "a b c d dprob sfa sfb prob sfd amax norm_const", required="a b grad d dprob sfa sfb prob", c="grad"
    )

    def __init__(
        self,
        sample_a: Tensor,
        sample_b: Tensor,
        sample_c: Tensor,
        sample_d: Tensor,
        sample_dprob: Tensor,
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
        required = (sample_a, sample_b, sample_c, sample_d, sample_dprob, sample_sfa, sample_sfb, sample_prob)
        hints = (acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size, vector_f32)
        super().__init__((*required, sample_sfd, sample_amax, sample_norm_const), alpha, hints)

    def execute(
        self,
        a_tensor: Tensor,
        b_tensor: Tensor,
        c_tensor: Tensor,
        d_tensor: Tensor,
        dprob_tensor: Tensor,
        sfa_tensor: Tensor,
        sfb_tensor: Tensor,
        prob_tensor: Tensor,
        sfd_tensor: Tensor | None = None,
        amax_tensor: Tensor | None = None,
        norm_const_tensor: Tensor | None = None,
        alpha: float | Tensor | None = None,
        current_stream: Any = None,
    ) -> None:
        """Write D, dprob, and SFD and amax where given. `alpha` defaults to the constructor's."""
        required = (a_tensor, b_tensor, c_tensor, d_tensor, dprob_tensor, sfa_tensor, sfb_tensor, prob_tensor)
        self._execute((*required, sfd_tensor, amax_tensor, norm_const_tensor), alpha, None, None, current_stream)
