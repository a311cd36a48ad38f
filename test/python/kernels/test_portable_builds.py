"""The portable kernels, compiled for each architecture without its GPU."""

import re

import pytest

from cudnn_srelu.formats import BF16, FORMATS
from cudnn_srelu.measure.problems import problem_of
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.problem import KNOWN_GPUS, Matrix

triton = pytest.importorskip("cudnn_srelu.engines.triton")

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma", 120: "mma.sync"}
WORKLOADS = {
    "large": Workload("mxfp4_16", 4096, 4096, 4096),
    "few_rows": Workload("mxfp8", 5, 1856, 2688, a_dtype="fp16", bias=True, d_dtype="nvfp4"),
    "experts": Workload("fp8", 300, 232, 464, 8, grouping="contiguous", d_dtype="mxfp8"),
    "backward": Workload("mxfp8_e5m2", 200, 136, 320, 2, backward=True, transposed=True),
}


def build(workload, arch):
    problem, device = problem_of(workload), KNOWN_GPUS[arch]
    return triton.build(problem, device, triton.candidates(problem, device)[0])


def gemm_ptx(plan):
    (binary,) = (each.binary for each in plan.launches if each.binary.metadata.name == "portable_gemm")
    return binary.asm["ptx"]


@pytest.mark.parametrize("arch", TENSOR_CORES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_it_fits_and_uses_the_tensor_cores(name, arch):
    # A tile of 32 rows is below what the asynchronous instructions take.
    assert ("mma.sync" if name == "few_rows" else TENSOR_CORES[arch]) in gemm_ptx(build(WORKLOADS[name], arch))


@pytest.mark.parametrize("arch", [100, 120])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_blackwell_multiplies_the_codes_themselves(format, arch):
    plan = build(Workload(format, 200, 136, 464), arch)
    assert re.search(rf"{TENSOR_CORES[arch]}\S*\.block_scale", gemm_ptx(plan))
    assert plan.workspace_size == 0


def test_the_workspace_is_at_most_the_operands_in_bf16():
    assert 0 < build(WORKLOADS["large"], 90).workspace_size <= 2 * (4096 + 4096) * 4096


@pytest.mark.parametrize("arch", [80, 120])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_quantize_is_one_launch_and_a_reduction_for_a_global_scale(format, arch):
    from cudnn_srelu.lowering.quantize import quantize_plan

    plan = quantize_plan((1, 512, 512), Matrix.compact(BF16, 512, 512), FORMATS[format], 0, KNOWN_GPUS[arch])
    assert len(plan.launches) == (2 if format == "nvfp4" else 1)
