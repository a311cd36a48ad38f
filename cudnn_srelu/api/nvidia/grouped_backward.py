"""NVIDIA's grouped GEMM + dsReLU API. Here the product is the gradient, and C is what the forward pass saved."""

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
from cudnn_srelu.api.nvidia.slots import Slots
from cudnn_srelu.dispatch.arguments import as_dtype
from cudnn_srelu.dispatch.gemm_entry import GemmEntry
from cudnn_srelu.dispatch.ops import Operation
from cudnn_srelu.formats import FP8

_NAMES = grouped_names(d="d_dtype")
_ENTRY = GemmEntry(lambda _: _NAMES, (*REQUIRED, "saved_c"), grouped_rules)
_WRAPPER = Operation("grouped_gemm_dsrelu_wrapper", _ENTRY, GroupedOptions, OPTIONS_SCHEMA)


def grouped_gemm_dsrelu_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor | None = None,
    c_tensor: Tensor | None = None,
    sfa_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    padded_offsets: Tensor | None = None,
    alpha_tensor: Tensor | None = None,
    prob_tensor: Tensor | None = None,
    dprob_tensor: Tensor | None = None,
    generate_dbias: bool = False,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: Any = None,
    b_major: str = "k",
    norm_const_tensor: Tensor | None = None,
    acc_dtype: Any = None,
    d_dtype: Any = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    use_dsrelu_reuse: bool = False,
    deterministic: bool | None = None,
    tanh_clamp_scale: float | None = None,
    current_stream: Any = None,
) -> TupleDict:
    """With the gradient `G = alpha[e] * Â B̂[e]ᵀ` and the saved C: `D = 2 * G * prob * relu(C)`.

    The arguments are as in `grouped_gemm_srelu_wrapper_sm100`. Every result has the same bits on every run, so
    `deterministic` changes nothing, and neither does `use_dsrelu_reuse`. Returns, in this order:

        d_row_tensor, d_col_tensor  D, quantized along N and along M if it is FP8; otherwise the same tensor twice
        d_srelu_tensor              the forward pass's `prob * relu(C)²`, quantized along M if D is FP8
        dprob_tensor                the sum over N of `G * relu(C)²`; the argument, overwritten, if one is given
        dbias_tensor                with `generate_dbias`, each expert's sum over M of D, `(experts, N, 1)` in bf16
        amax_tensor                 `(experts, 1)`, unless D is FP8
        sfd_row_tensor, sfd_col_tensor, sfd_col_d_srelu_tensor   the scales of the first three, if D is FP8
    """
    d_dtype = torch.bfloat16 if d_dtype is None else as_dtype("d_dtype", d_dtype)
    hints = mma_tiler_mn, cluster_shape_mn, vector_f32
    weights = ((n,), b_dtype, b_major) if b_tensor is None and b_ptrs is not None else None
    options, scalars = grouped_options(
        cd_major, acc_dtype, hints, sf_vec_size, discrete_col_sfd, tanh_clamp_scale, weights
    )
    a_tensor, b_tensor = as_packed(a_tensor, b_tensor, sfa_tensor, sf_vec_size)
    # A custom op writes only what it allocates.
    in_place = dprob_tensor is not None and (current_stream is not None or not torch.compiler.is_compiling())
    tensors = {
        "a": a_tensor,
        "b": b_tensor,
        "saved_c": c_tensor,
        "sfa": sfa_tensor,
        "sfb": sfb_tensor,
        "group_rows": padded_offsets,
        "alpha": alpha_tensor,
        "prob": prob_tensor,
        "dprob": dprob_tensor if in_place else None,
        "b_ptrs": b_ptrs,
        "sfb_ptrs": sfb_ptrs,
        "norm_const": norm_const_tensor,
    }
    outputs = {
        "d": d_dtype,
        "recomputed": d_dtype,
        "dprob": None if in_place else torch.float32,
        "dbias": torch.bfloat16 if generate_dbias else None,
    }
    if d_dtype in FP8:
        scale_dtype = getattr(sfa_tensor, "dtype", None)
        outputs |= {"d_col": d_dtype, "sfd": scale_dtype, "sfd_col": scale_dtype, "sf_recomputed": scale_dtype}
    else:
        outputs["amax"] = torch.float32
    result = _WRAPPER(tensors, outputs, options, scalars, current_stream)
    if not in_place:
        dprob_tensor = result["dprob"] if dprob_tensor is None else dprob_tensor.copy_(result["dprob"])
    return TupleDict(
        d_row_tensor=result["d"],
        d_col_tensor=result.get("d_col", result["d"]),
        d_srelu_tensor=result["recomputed"],
        dprob_tensor=dprob_tensor,
        dbias_tensor=result.get("dbias"),
        amax_tensor=result.get("amax"),
        sfd_row_tensor=result.get("sfd"),
        sfd_col_tensor=result.get("sfd_col"),
        sfd_col_d_srelu_tensor=result.get("sf_recomputed"),
    )


class GroupedGemmDsreluSm100(GroupedOp, Slots):
    """Runs `grouped_gemm_dsrelu_wrapper_sm100` into the caller's outputs.

    It is deterministic whatever `deterministic` says. That flag only asks for NVIDIA's protocol, in which `execute`
    fills two workspaces, and `reduce_dprob_workspace` and `reduce_dbias_workspace` add them to dprob and dbias.
    """

    _SAMPLES, _ARGUMENTS = grouped_class_entries(("saved_c", "d", "dprob"), d="d_row")

    def __init__(
        self,
        sample_a: Tensor,
        sample_b: Tensor | None = None,
        sample_c: Tensor | None = None,
        sample_d_row: Tensor | None = None,
        sample_d_col: Tensor | None = None,
        sample_d_srelu: Tensor | None = None,
        sample_sfa: Tensor | None = None,
        sample_sfb: Tensor | None = None,
        sample_padded_offsets: Tensor | None = None,
        sample_alpha: Tensor | None = None,
        sample_prob: Tensor | None = None,
        sample_dprob: Tensor | None = None,
        sample_dbias: Tensor | None = None,
        sample_dprob_workspace: Tensor | None = None,
        sample_dbias_workspace: Tensor | None = None,
        num_experts: int | None = None,
        b_shape: tuple[int, ...] | None = None,
        b_dtype: Any = None,
        sample_sfd_row: Tensor | None = None,
        sample_sfd_col: Tensor | None = None,
        sample_sfd_col_d_srelu: Tensor | None = None,
        sample_amax: Tensor | None = None,
        sample_norm_const: Tensor | None = None,
        acc_dtype: Any = None,
        mma_tiler_mn: tuple[int, int] = (256, 256),
        cluster_shape_mn: tuple[int, int] | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        b_major: str = "k",
        use_dynamic_sched: bool = False,
        use_dsrelu_reuse: bool = False,
        deterministic: bool = False,
        tanh_clamp_scale: float | None = None,
    ) -> None:
        samples = {
            "a": sample_a,
            "b": sample_b,
            "saved_c": sample_c,
            "d": sample_d_row,
            "d_col": sample_d_col,
            "recomputed": sample_d_srelu,
            "sfa": sample_sfa,
            "sfb": sample_sfb,
            "group_rows": sample_padded_offsets,
            "alpha": sample_alpha,
            "prob": sample_prob,
            "dprob": sample_dprob,
            "dbias": sample_dbias,
            "sfd": sample_sfd_row,
            "sfd_col": sample_sfd_col,
            "sf_recomputed": sample_sfd_col_d_srelu,
            "amax": sample_amax,
            "norm_const": sample_norm_const,
        }
        hints = mma_tiler_mn, cluster_shape_mn, vector_f32
        weights = pointed_to(samples, num_experts, b_shape, b_dtype, b_major)
        options = grouped_options("n", acc_dtype, hints, sf_vec_size, discrete_col_sfd, tanh_clamp_scale, weights)
        super().__init__(samples, num_experts, *options)
        self._tile, self._cluster, self._uses_slots = mma_tiler_mn, cluster_shape_mn, deterministic
        try:
            self._check_slots(samples, sample_dprob_workspace, sample_dbias_workspace, "sample_{}_workspace")
        except ValueError as error:
            self._refusal = self._refusal or str(error)

    def execute(
        self,
        a_tensor: Tensor,
        c_tensor: Tensor,
        d_row_tensor: Tensor,
        d_col_tensor: Tensor | None,
        sfa_tensor: Tensor,
        padded_offsets: Tensor,
        alpha_tensor: Tensor,
        prob_tensor: Tensor,
        dprob_tensor: Tensor,
        b_tensor: Tensor | None = None,
        sfb_tensor: Tensor | None = None,
        dbias_tensor: Tensor | None = None,
        dprob_workspace_tensor: Tensor | None = None,
        dbias_workspace_tensor: Tensor | None = None,
        b_ptrs: Tensor | None = None,
        sfb_ptrs: Tensor | None = None,
        sfd_row_tensor: Tensor | None = None,
        sfd_col_tensor: Tensor | None = None,
        d_srelu_tensor: Tensor | None = None,
        sfd_col_d_srelu_tensor: Tensor | None = None,
        amax_tensor: Tensor | None = None,
        norm_const_tensor: Tensor | None = None,
        current_stream: Any = None,
    ) -> None:
        """Write D, dprob, and the other outputs where given. `d_col_tensor` is written only if D is FP8."""
        tensors = {
            "a": a_tensor,
            "saved_c": c_tensor,
            "d": d_row_tensor,
            "d_col": d_col_tensor,
            "sfa": sfa_tensor,
            "group_rows": padded_offsets,
            "alpha": alpha_tensor,
            "prob": prob_tensor,
            "dprob": dprob_tensor,
            "b": b_tensor,
            "sfb": sfb_tensor,
            "dbias": dbias_tensor,
            "b_ptrs": b_ptrs,
            "sfb_ptrs": sfb_ptrs,
            "sfd": sfd_row_tensor,
            "sfd_col": sfd_col_tensor,
            "recomputed": d_srelu_tensor,
            "sf_recomputed": sfd_col_d_srelu_tensor,
            "amax": amax_tensor,
            "norm_const": norm_const_tensor,
        }
        self._check_slots(tensors, dprob_workspace_tensor, dbias_workspace_tensor, "{}_workspace_tensor")
        if not self._uses_slots:
            self._run_grouped(tensors, current_stream)
            return
        with self._into_slots(tensors, dprob_workspace_tensor, dbias_workspace_tensor, current_stream):
            self._run_grouped(tensors, current_stream)
