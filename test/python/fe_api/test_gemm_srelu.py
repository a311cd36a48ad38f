"""`GemmSreluSm100` and its wrapper, as documented, on every engine.

Each distinct format, dtype or layout costs a compilation, so combinations are covered in pairs.
"""

import inspect
from dataclasses import replace
from operator import attrgetter

import oracle
import pytest
import torch
from gemm_calls import (
    FEW_ROWS,
    MANY_ROWS,
    SMALL,
    Call,
    Case,
    batched,
    both_regimes,
    label,
    on_engines,
    on_gpu_engines,
    same_bits,
)
from oracle import BF16, E4M3, E5M2, FORMATS, FP16, FP32

import cudnn_srelu
from cudnn_srelu.dispatch.observers import record

FEW_EVEN_ROWS = (14, 560, 1312, 1)  # m-major FP4 packs rows in pairs


@both_regimes
@pytest.mark.parametrize("format", FORMATS)
def test_wrapper(engine, device, format, size):
    fp4 = format not in ("mxfp8", "mxfp8_e5m2")
    call = Call(Case(format, size), device).wrap().check(engine)
    assert set(call.outputs) == {"c_tensor", "d_tensor"} | ({"amax_tensor"} if fp4 else set())


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_engine_that_runs_when_none_is_named(place, monkeypatch):
    for variable in ("CUDNN_SRELU_ENGINE", "CUDNN_SRELU_ENGINE_CONFIG"):
        monkeypatch.delenv(variable, raising=False)
    with record() as launches:
        call = Call(Case(), place).wrap()
    [(_, device, selection)] = launches
    own = {0: "reference", 90: "hopper"}.get(device.arch, "mma")
    assert selection.engine == ("cudnn" if device.hardware_arch >= 100 else own)
    call.check(selection.engine)


@pytest.mark.gpu
@on_engines("reference")
def test_the_reference_runs_on_a_gpu_too(engine):
    Call(Case("mxfp8", d_dtype=E4M3), "cuda").execute().check(engine)


@on_engines("cudnn_expanded")
def test_cudnn_takes_the_plain_case(engine, device):
    """Its other tests skip what it declines, which must not become everything."""
    try:
        Call(Case(), device).wrap().check(engine)
    except ValueError as refusal:
        pytest.fail(str(refusal))


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", batched(MANY_ROWS, 2), FP32, FP32),
        Case("nvfp4", batched(FEW_ROWS, 3), FP16, FP16),
        Case("mxfp4", batched(MANY_ROWS, 2), FP16, FP32),
        Case("mxfp4", batched(FEW_ROWS, 2), FP32, BF16, amax=False),
        Case("mxfp4", batched(MANY_ROWS, 2), E4M3, FP16, alpha=24.0),
        Case("mxfp4_16", FEW_ROWS, E5M2, BF16, alpha=-0.5),
        Case("mxfp8", batched(MANY_ROWS, 2), BF16, E4M3),
        Case("mxfp8", batched(FEW_ROWS, 2), FP32, E5M2, amax=False, norm_const=0.01),
        Case("mxfp8_e5m2", (131, 200, 416, 1), E5M2, E5M2),
        Case("mxfp8_e5m2", (3, 1000, 416, 1), E4M3, E4M3, norm_const=448.0),
    ],
    ids=label,
)
def test_output_dtypes_and_batches(engine, device, case):
    Call(case, device).execute().check(engine)


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", batched(MANY_ROWS, 2), majors="mkn"),
        Case("nvfp4", FEW_EVEN_ROWS, majors="knm"),
        Case("mxfp4", batched(FEW_EVEN_ROWS, 2), majors="mnn"),
        Case("mxfp4", (304, 560, 800, 1), majors="kkm"),
        Case("mxfp8", (304, 560, 800, 2), d_dtype=E4M3, majors="mnm"),
        Case("mxfp8_e5m2", FEW_ROWS, majors="mkm"),
    ],
    ids=label,
)
def test_layouts(engine, device, case):
    Call(case, device).execute().check(engine)


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", batched(MANY_ROWS, 2), view="padded", scale_layout="unpermuted"),
        Case("nvfp4", batched(FEW_ROWS, 2), view="interleaved", scale_layout="rows_padded"),
        Case("nvfp4", (150, 281, 330, 2), view="offset", scale_layout="offset"),
        Case("mxfp4", (7, 281, 1318, 2), view="offset", scale_layout="rows"),
        Case("mxfp4", batched(MANY_ROWS, 2), view="interleaved", scale_layout="rows_padded"),
        Case("mxfp8", (131, 281, 331, 2), d_dtype=E4M3, majors="knn", view="offset", scale_layout="rows"),
    ],
    ids=label,
)
def test_views_and_scale_layouts(engine, device, case):
    Call(case, device).execute().check(engine)


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", (1, 1, 2, 1)),
        Case("nvfp4", (2, 2, 34, 2), majors="mnm"),
        Case("nvfp4", (129, 257, 130, 1)),
        Case("mxfp8", (1, 33, 1, 3)),
        Case("mxfp8", (65, 1, 4127, 1)),
    ],
    ids=label,
)
def test_unit_axes_and_partial_blocks(engine, device, case):
    Call(case, device).execute().check(engine)


@pytest.mark.parametrize("m", [1, 16, 17, 64, 65, 128])
def test_every_height_of_tile(engine, device, m):
    Call(Case("nvfp4", (m, 560, 800, 1)), device).wrap().check(engine)


@on_gpu_engines
@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", (1700, 2608, 320, 1)),
        Case("mxfp4", (1700, 2608, 320, 1)),
        Case("nvfp4", (13, 40016, 288, 1)),
        Case("mxfp8", (13, 272, 16416, 1)),
    ],
    ids=label,
)
def test_more_work_than_one_wave(engine, device, case):
    Call(case, device).wrap().check(engine)


def test_strides_of_unit_axes_mean_nothing(engine, device):
    call = Call(Case("nvfp4", (1, 560, 800, 1)), device)
    for name, tensor in call.inputs.items():
        strides = [1 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        call.inputs[name] = tensor.as_strided(tensor.shape, strides)
    call.wrap().check(engine)


def test_one_b_and_one_prob_for_every_batch(engine, device):
    call = Call(Case("nvfp4", batched(SMALL, 3)), device)
    call.b.codes[1:], call.b.scale_codes[1:] = call.b.codes[:1], call.b.scale_codes[:1]
    for name in ("b_tensor", "sfb_tensor", "prob_tensor"):
        call.inputs[name] = call.inputs[name][..., :1].expand_as(call.inputs[name])
    call.wrap().check(engine)


def test_uint8_is_packed_fp4(engine, device):
    call = Call(Case(), device)
    call.wrap(**{name: call.inputs[name].view(torch.uint8) for name in ("a_tensor", "b_tensor")}).check(engine)
    assert "amax_tensor" in call.outputs


@on_engines("reference")
@pytest.mark.parametrize("c_major", ["n", "m"])
def test_wrapper_lays_out_what_it_allocates(engine, device, c_major):
    call = Call(Case("mxfp8", (130, 200, 64, 2), FP16, E4M3, "kk" + c_major), device).wrap().check(engine)
    assert set(call.outputs) == {"c_tensor", "d_tensor", "sfd_tensor"}
    for name in ("c_tensor", "d_tensor"):
        assert call.outputs[name].shape == (130, 200, 2)
        assert call.outputs[name].stride("mn".index(c_major)) == 1
    sfd = call.outputs["sfd_tensor"]
    assert (sfd.shape, sfd.dtype) == ((32, 4, 2, 4, 2, 2), torch.float8_e8m0fnu)
    assert sfd.permute(5, 2, 4, 0, 1, 3).is_contiguous()


@on_engines("reference")
def test_result_by_key_by_index_and_unpacked(engine, device):
    call = Call(Case(size=SMALL, alpha=1.0), device)
    result = cudnn_srelu.gemm_srelu_wrapper_sm100(*call.inputs.values())
    call.keep(result).check(engine)
    keys = ["c_tensor", "d_tensor", "amax_tensor", "sfd_tensor"]
    assert list(result.keys()) == keys
    for index, (key, unpacked) in enumerate(zip(keys, result, strict=True)):
        assert result[key] is result[index] is unpacked
    _, _, amax, sfd = result
    assert (amax.shape, amax.dtype, sfd) == ((1,), FP32, None)
    with pytest.raises(IndexError):
        result[4]
    with pytest.raises(KeyError):
        result["d"]


SIGNATURES = {
    "gemm_srelu_wrapper_sm100": "a_tensor b_tensor sfa_tensor sfb_tensor prob_tensor alpha=1.0 c_major=n "
    "c_dtype=torch.bfloat16 d_dtype=torch.bfloat16 acc_dtype=torch.float32 mma_tiler_mn=(256,256) "
    "cluster_shape_mn=None norm_const_tensor=None sf_vec_size=16 vector_f32=False stream=None",
    "GemmSreluSm100": "sample_a sample_b sample_c sample_d sample_sfa sample_sfb sample_prob sample_sfd=None "
    "sample_amax=None sample_norm_const=None alpha=1.0 acc_dtype=torch.float32 mma_tiler_mn=(256,256) "
    "cluster_shape_mn=None sf_vec_size=16 vector_f32=False",
    "GemmSreluSm100.execute": "self a_tensor b_tensor c_tensor d_tensor sfa_tensor sfb_tensor prob_tensor "
    "sfd_tensor=None amax_tensor=None norm_const_tensor=None alpha=None current_stream=None",
    "gemm_dsrelu_wrapper_sm100": "a_tensor b_tensor c_tensor sfa_tensor sfb_tensor prob_tensor alpha=1.0 d_major=n "
    "d_dtype=torch.bfloat16 acc_dtype=torch.float32 mma_tiler_mn=(256,256) cluster_shape_mn=None "
    "norm_const_tensor=None sf_vec_size=16 vector_f32=False stream=None",
    "GemmDsreluSm100": "sample_a sample_b sample_c sample_d sample_dprob sample_sfa sample_sfb sample_prob "
    "sample_sfd=None sample_amax=None sample_norm_const=None alpha=1.0 acc_dtype=torch.float32 "
    "mma_tiler_mn=(256,256) cluster_shape_mn=None sf_vec_size=16 vector_f32=False",
    "GemmDsreluSm100.execute": "self a_tensor b_tensor c_tensor d_tensor dprob_tensor sfa_tensor sfb_tensor "
    "prob_tensor sfd_tensor=None amax_tensor=None norm_const_tensor=None alpha=None current_stream=None",
    "grouped_gemm_srelu_wrapper_sm100": "a_tensor b_tensor=None sfa_tensor=None sfb_tensor=None padded_offsets=None "
    "alpha_tensor=None bias_tensor=None b_ptrs=None sfb_ptrs=None n=None b_dtype=None b_major=k "
    "norm_const_tensor=None prob_tensor=None acc_dtype=None c_dtype=None d_dtype=None cd_major=n "
    "mma_tiler_mn=(256,256) cluster_shape_mn=None sf_vec_size=16 vector_f32=False m_aligned=256 "
    "discrete_col_sfd=False use_dynamic_sched=False tanh_clamp_scale=None current_stream=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_names_order_and_defaults_are_nvidias(name):
    parameters = inspect.signature(attrgetter(name)(cudnn_srelu)).parameters.values()
    positional = [each for each in parameters if each.kind != each.KEYWORD_ONLY]
    written = [each.name if each.default is each.empty else f"{each.name}={each.default}" for each in positional]
    assert [each.replace(" ", "") for each in written] == SIGNATURES[name].split()


def test_execute_takes_other_sizes_than_the_samples(engine, device):
    op = Call(Case(size=FEW_ROWS), device).allocate().compiled()
    Call(Case(size=MANY_ROWS), device).execute(op).check(engine)


def test_execute_takes_another_alpha_for_one_call(engine, device):
    op = Call(Case(size=FEW_ROWS, alpha=0.75), device).allocate().compiled()
    other = Call(Case(size=FEW_ROWS, alpha=-1.5), device)
    other.execute(op, alpha=-1.5).check(engine)
    other.execute(op, alpha=torch.tensor([-1.5], device=device)).check(engine)
    Call(Case(size=FEW_ROWS, alpha=0.0), device).execute(op, alpha=0.0).check(engine)
    Call(Case(size=FEW_ROWS, alpha=0.75), device).execute(op).check(engine)


def test_every_call_overwrites_amax(engine, device):
    call = Call(Case(size=FEW_ROWS), device).allocate()
    op = call.compiled()
    for stale in (1e30, torch.inf):
        call.outputs["amax_tensor"].fill_(stale)
        op.execute(**call.inputs, **call.outputs)
        call.check(engine)


@on_engines("reference")
@pytest.mark.parametrize(
    "options",
    [
        {"mma_tiler_mn": (128, 64), "cluster_shape_mn": (1, 1)},
        {"mma_tiler_mn": (128, 192)},
        {"mma_tiler_mn": (256, 128), "cluster_shape_mn": (2, 1), "vector_f32": True},
        {"c_dtype": "bfloat16", "d_dtype": "bfloat16", "acc_dtype": "float32"},
    ],
    ids=str,
)
def test_hints_and_dtype_names_change_nothing(engine, device, options):
    call = Call(Case(size=SMALL), device)
    assert same_bits(call.wrapper(**options)["d_tensor"], call.wrap().check(engine).outputs["d_tensor"])


@on_engines("reference")
def test_cutlass_types_name_dtypes(engine, device):
    cutlass = pytest.importorskip("cutlass")
    types = {"c_dtype": cutlass.Float16, "d_dtype": cutlass.Float8E4M3FN, "acc_dtype": cutlass.Float32}
    Call(Case("mxfp8", SMALL, FP16, E4M3), device).wrap(**types).check(engine)


def test_fp8_d_and_sfd_are_the_next_a_and_sfa(engine, device):
    first = Call(Case("mxfp8", batched(MANY_ROWS, 2), BF16, E4M3), device).execute()
    d, sfd = first.outputs["d_tensor"], first.outputs["sfd_tensor"]
    second = Call(Case("mxfp8", (300, 272, 560, 2), alpha=1 / 64, seed=1), device)
    second.wrap(a_tensor=d, sfa_tensor=sfd)
    sums = oracle.product(oracle.dequantized(d, sfd, 32), second.b.values)
    c, d = oracle.forward(sums, oracle.read(second.inputs["prob_tensor"]), 1 / 64)
    oracle.assert_stored("C", second.outputs["c_tensor"], c)
    oracle.assert_stored("D", second.outputs["d_tensor"], d)


@both_regimes
@pytest.mark.parametrize("case", [Case("nvfp4"), Case("mxfp4"), Case("mxfp8"), Case(backward=True)], ids=label)
def test_the_same_bits_every_time(engine, device, case, size):
    call = Call(replace(case, size=size), device).wrap().check(engine)
    if engine.startswith("cudnn"):  # its float atomics are why the backward pass reaches it only by pin
        call.outputs.pop("dprob_tensor", None)
    for run in range(2 if engine == "reference" else 100):
        result = call.wrapper()
        changed = [name for name, first in call.outputs.items() if not same_bits(first, result[name])]
        assert not changed, f"{changed} changed in run {run}"
