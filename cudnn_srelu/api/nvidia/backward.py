"""NVIDIA's dense GEMM + dsReLU API. What it calls C is an input: the gradient of the forward pass's D."""

from typing import Any

import torch
from torch import Tensor

from cudnn_srelu.api.nvidia.mirror import MirroredOp, TupleDict, argument_names, class_entries, side_outputs
from cudnn_srelu.api.nvidia.rules import OPTIONS_SCHEMA, Options, pair, rules
from cudnn_srelu.dispatch.arguments import as_dtype, split_alpha
from cudnn_srelu.dispatch.gemm_entry import GemmEntry
from cudnn_srelu.dispatch.ops import Operation

_NAMES = argument_names("{}_tensor", grad="c_tensor", d="d_dtype")
_REQUIRED = ("a", "b", "grad", "sfa", "sfb", "prob")
_WRAPPER = Operation("gemm_dsrelu_wrapper", GemmEntry(lambda _: _NAMES, _REQUIRED, rules), Options, OPTIONS_SCHEMA)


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
    tensors = {
        "a": a_tensor,
        "b": b_tensor,
        "sfa": sfa_tensor,
        "sfb": sfb_tensor,
        "prob": prob_tensor,
        "norm_const": norm_const_tensor,
        "grad": c_tensor,
        "alpha": alpha_tensor,
    }
    outputs = {"d": d_dtype, "dprob": torch.float32, **side_outputs(a_tensor, sfa_tensor, d_dtype)}
    options = Options(
        d_major, as_dtype("acc_dtype", acc_dtype), pair(mma_tiler_mn), pair(cluster_shape_mn), sf_vec_size, vector_f32
    )
    result = _WRAPPER(tensors, outputs, options, {"alpha": alpha}, stream).get
    return TupleDict(
        d_tensor=result("d"), dprob_tensor=result("dprob"), amax_tensor=result("amax"), sfd_tensor=result("sfd")
    )


class GemmDsreluSm100(MirroredOp):
    """Runs `gemm_dsrelu_wrapper_sm100` into the caller's outputs. `execute` takes any sizes, in the samples' dtypes."""

    _SAMPLES, _ARGUMENTS = class_entries((*_REQUIRED, "d", "dprob"), grad="c")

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
        samples = {
            "a": sample_a,
            "b": sample_b,
            "grad": sample_c,
            "d": sample_d,
            "dprob": sample_dprob,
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
        tensors = {
            "a": a_tensor,
            "b": b_tensor,
            "grad": c_tensor,
            "d": d_tensor,
            "dprob": dprob_tensor,
            "sfa": sfa_tensor,
            "sfb": sfb_tensor,
            "prob": prob_tensor,
            "sfd": sfd_tensor,
            "amax": amax_tensor,
            "norm_const": norm_const_tensor,
        }
        self._execute(tensors, alpha, current_stream)
