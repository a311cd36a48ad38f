"""Everything that takes a user's tensors."""

from cudnn_srelu.api.explanation import explain
from cudnn_srelu.api.gemm import gemm_dsrelu, gemm_srelu
from cudnn_srelu.api.nvidia.backward import GemmDsreluSm100, gemm_dsrelu_wrapper_sm100
from cudnn_srelu.api.nvidia.forward import GemmSreluSm100, gemm_srelu_wrapper_sm100
from cudnn_srelu.api.nvidia.grouped import GroupedGemmSreluSm100, grouped_gemm_srelu_wrapper_sm100
from cudnn_srelu.api.nvidia.grouped_backward import GroupedGemmDsreluSm100, grouped_gemm_dsrelu_wrapper_sm100
from cudnn_srelu.api.nvidia.namespace import install, uninstall

__all__ = [
    "GemmDsreluSm100",
    "GemmSreluSm100",
    "GroupedGemmDsreluSm100",
    "GroupedGemmSreluSm100",
    "explain",
    "gemm_dsrelu",
    "gemm_dsrelu_wrapper_sm100",
    "gemm_srelu",
    "gemm_srelu_wrapper_sm100",
    "grouped_gemm_dsrelu_wrapper_sm100",
    "grouped_gemm_srelu_wrapper_sm100",
    "install",
    "uninstall",
]
