"""The Hopper kernel and its cost model, without a GPU."""

import importlib
import itertools
import re
import subprocess
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
from grouped_calls import GroupedCall, GroupedCase
from oracle import E4M3
from soak import soak

from cudnn_srelu.errors import Unsupported
from cudnn_srelu.measure.inputs import problem_of
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning import settings
from cudnn_srelu.planning.ranking import first_able
from cudnn_srelu.problem import KNOWN_GPUS

triton = pytest.importorskip("triton")
hopper = pytest.importorskip("cudnn_srelu.engines.hopper")

H100 = KNOWN_GPUS[90]
CUBE = (4096, 4096, 4096)


def best(workload, **knobs):
    return hopper.candidates(problem_of(workload), H100, knobs)[0]


def build(workload, **knobs):
    return hopper.build(problem_of(workload), H100, best(workload, **knobs))


def gemm_of(plan):
    (binary,) = (each.binary for each in plan.launches if each.binary.metadata.name == "hopper_gemm")
    return binary


def machine_code(plan, folder):
    (folder / "kernel.cubin").write_bytes(gemm_of(plan).kernel)
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_asynchronous(plan, instruction, folder):
    lines = [line for line in machine_code(plan, folder).splitlines() if instruction in line]
    assert 0 < sum("gsb0" in line for line in lines) <= len(lines) / 2


@pytest.mark.parametrize(
    ("workload", "knobs", "instruction"),
    [
        (Workload("nvfp4", *CUBE), {}, "HGMMA"),
        (Workload("mxfp8", *CUBE, d_dtype="mxfp8"), {"tile_m": 256}, "HGMMA"),
        soak(Workload("nvfp4", 160, 21504, 4096), {"tile_m": 192, "tile_n": 192, "splits": 2}, "HGMMA"),
        soak(Workload("mxfp4", *CUBE), {"method": "fold"}, "QGMMA"),
        (Workload("mxfp4", 512, 4096, 7168), {"method": "fold_in_registers"}, "QGMMA"),
        (Workload("fp8", 16, 4096, 4127, per_channel=True), {}, "QGMMA"),
        (Workload("nvfp4", 64, 2688, 464, backward=True, transposed=True), {"tile_m": 64}, "HGMMA"),
        soak(
            Workload("mxfp4", 4096, 1856, 2688, 32, grouping="contiguous", a_dtype="fp16", d_dtype="nvfp4"), {}, "HGMMA"
        ),
        (Workload("nvfp4", 24576, 1856, 2688, 128, grouping="contiguous"), {"tile_m": 224, "tile_n": 192}, "HGMMA"),
        (Workload("nvfp4", 24576, 1856, 2688, 128, grouping="contiguous", allow_fp8=True), {}, "QGMMA"),
    ],
    ids=str,
)
def test_ptxas_keeps_the_wgmmas_asynchronous(workload, knobs, instruction, tmp_path):
    """When it cannot, it only warns, and closes a group after every one."""
    assert_asynchronous(build(workload, **knobs), instruction, tmp_path)


def test_so_it_does_beside_every_output_of_the_grouped_backward(tmp_path):
    case = GroupedCase(
        "mxfp8", (512, 256, 256, 2), d_dtype=E4M3, offsets=(256, 512), backward=True, pointers=True, by_expert=True
    )
    problem = GroupedCall(case, "cpu").problem()
    knobs = hopper.candidates(problem, H100, {"tile_m": 128, "tile_n": 128, "splits": 1})[0]
    assert_asynchronous(hopper.build(problem, H100, knobs), "HGMMA", tmp_path)


@pytest.mark.parametrize(
    ("format", "knobs"),
    [
        soak("nvfp4", {"method": "decode", "tile_m": 208, "tile_n": 192}),
        soak("mxfp4", {"method": "direct", "tile_m": 176}),
        soak("nvfp4", {"method": "round", "tile_m": 144, "tile_n": 192}),
        ("mxfp8", {"method": "round", "tile_m": 224, "splits": 2}),
    ],
    ids=str,
)
def test_odd_heights_and_rounding_keep_them_asynchronous_too(format, knobs, tmp_path):
    problem = replace(problem_of(Workload(format, *CUBE, a_dtype="bf16")), allow_fp8=True)
    code = machine_code(hopper.build(problem, H100, hopper.candidates(problem, H100, knobs)[0]), tmp_path)
    lines = [line for line in code.splitlines() if ("QGMMA" if knobs["method"] == "round" else "HGMMA") in line]
    assert 0 < sum("gsb0" in line for line in lines) <= len(lines) / 2


@pytest.mark.parametrize(
    ("workload", "tile_m", "tile_n"),
    [(Workload("nvfp4", 8, 512, 512), 8, 64), (Workload("mxfp8", 512, 512, 512, d_dtype="mxfp8"), 64, 256)],
    ids=str,
)
def test_the_ring_lies_at_the_start_of_shared_memory(workload, tile_m, tile_n, tmp_path):
    """Our wgmmas count on that wherever Triton cannot be asked for an address. So its allocator is run again here."""
    from triton._C.libtriton import ir, nvidia, passes

    (tmp_path / "kernel.ttgir").write_text(gemm_of(build(workload, tile_m=tile_m, tile_n=tile_n)).asm["ttgir"])
    context = ir.context()
    ir.load_dialects(context)
    nvidia.load_dialects(context)
    module, manager = ir.parse_mlir_module(str(tmp_path / "kernel.ttgir"), context), ir.pass_manager(context)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, 90, 80)
    manager.run(module, "allocating")
    offsets = re.findall(r"local_alloc .*allocation.offset = (\d+).*memdesc<\d+x64x\d+xi32", str(module))
    assert offsets == ["0"]


def test_only_an_aligned_bf16_a_is_read_in_place():
    problem = problem_of(Workload("nvfp4", 4096, 512, 4096, a_dtype="bf16"))
    plan = hopper.build(problem, H100, hopper.candidates(problem, H100, {"splits": 1})[0])
    assert (len(plan.launches), plan.workspace_size) == (1, 0)
    for change in ({"alignment": 8}, {"strides": (4100, 1, 0)}, {"strides": (0, 1, 0)}, {"strides": (8192, 2, 0)}):
        offered = hopper.candidates(replace(problem, a=replace(problem.a, **change)), H100)
        assert {each["method"] for each in offered} == {"decode"}


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_rounding_needs_permission_and_exact_outranks_that(format):
    def methods(**changes):
        problem = replace(problem_of(Workload(format, *CUBE, a_dtype="bf16")), **changes)
        return [each["method"] for each in hopper.candidates(problem, H100)]

    assert methods(allow_fp8=True)[0] == "round"
    assert set(methods()) == set(methods(allow_fp8=True, exact=True)) <= {"decode", "direct"}


def test_few_rows_need_no_workspace_that_grows_with_the_weights():
    for workload in (
        Workload("nvfp4", 16, 26624, 21504),
        Workload("mxfp8", 48, 5120, 2048, 512, grouping="contiguous"),
    ):
        assert build(workload).workspace_size < 8 << 20


def test_only_narrow_outputs_that_need_not_be_exact_use_the_fp8_tensor_cores():
    for format, method in (("mxfp4", "fold"), ("fp8", "fp8")):
        assert best(Workload(format, *CUBE))["method"] == method
        for problem in (problem_of(Workload(format, *CUBE), True), problem_of(Workload(format, *CUBE, d_dtype="fp32"))):
            assert {each["method"] for each in hopper.candidates(problem, H100)} == {"decode"}


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_the_model_sees_no_cliff_as_m_grows(format):
    from cudnn_srelu.engines.hopper.model import microseconds, ranked_tactics

    def predicted(m):
        problem = problem_of(Workload(format, m, 21504, 4096))
        return microseconds(problem, H100, ranked_tactics(problem, H100)[0])

    rows = sorted({2**power + extra for power in range(14) for extra in (0, 1)})
    assert all(predicted(more) < 1.55 * predicted(m) for m, more in itertools.pairwise(rows) if more == m + 1)


@pytest.mark.parametrize("shape", [(300, 232, 2688), (16, 3712, 2688), (1, 1024, 8192)])
def test_a_few_long_tiles_are_cut_along_k(shape):
    """A lone warpgroup waits out every latency, while most SMs have nothing to do."""
    assert best(Workload("nvfp4", *shape))["splits"] > 2


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("a_dtype", ["bf16", "fp16"])
def test_pairs_of_blocks_take_no_tile_from_a_pin(format, a_dtype):
    from cudnn_srelu.engines.hopper.tactics import HEIGHTS, cluster_size, possible_shapes

    few, many = (problem_of(Workload(format, m, 6144, 4096, a_dtype=a_dtype)) for m in (512, 4096))
    alone, in_pairs = ([shape for shape, _ in possible_shapes(each, H100, HEIGHTS)] for each in (few, many))
    assert alone == in_pairs and any(cluster_size(many, each) == 2 for each in in_pairs)


def test_a_pin_that_does_not_fit_names_the_knob():
    with pytest.raises(Unsupported, match=r"method is pinned to fold.* decode"):
        hopper.candidates(problem_of(Workload("nvfp4", *CUBE)), H100, {"method": "fold"})


@pytest.mark.parametrize("version", ["3.6.0", "9.0.0"])
def test_only_an_unknown_triton_may_fail_to_compile(version, monkeypatch):
    def fail(*_):
        raise AttributeError("module 'gluon' has no attribute 'warp_specialize'")

    monkeypatch.setattr("cudnn_srelu.jit.launcher.compile_kernel", fail)
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr("cudnn_srelu.engines.gluon._incompatibilities", {})
    workload = Workload("nvfp4", *CUBE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with pytest.raises(AttributeError if version == "3.6.0" else Unsupported, match="warp_specialize"):
                build(workload)
    assert len(caught) == (version != "3.6.0")


@pytest.mark.parametrize("error", [ImportError, AttributeError])
@pytest.mark.parametrize(("engine", "arch"), [("mma", 80), ("hopper", 90)])
def test_an_engine_that_an_unknown_triton_cannot_import_warns_once_and_gives_way(engine, arch, error, monkeypatch):
    def import_module(name, real=importlib.import_module):
        if name == f"cudnn_srelu.engines.{engine}":
            raise error("Gluon has no async_copy")
        return real(name)

    monkeypatch.setattr("cudnn_srelu.engines.importlib", SimpleNamespace(import_module=import_module))
    monkeypatch.setattr(triton, "__version__", "9.0.0")
    monkeypatch.setattr("cudnn_srelu.engines.gluon._incompatibilities", {})
    device = replace(KNOWN_GPUS[arch], name=f"without {engine}, by {error.__name__}")
    with pytest.warns(RuntimeWarning, match=f"the {engine} engine is off.*async_copy") as caught:
        for m in (300, 4096):
            assert first_able(problem_of(Workload("nvfp4", m, 256, 256)), device, settings()).rule.engine == "triton"
    assert len(caught) == 1
