"""Mixtures of experts: the contiguous layout, and the masked one."""

from dataclasses import replace

import oracle
import pytest
import torch
from gemm_calls import Call, Case, captured, label, on_engines, on_own_engines
from oracle import BF16, E4M3, E5M2, FP16, FP32

# Empty experts first, in the middle and last; one row; and rows that belong to no expert.
SPARSE = Case(size=(45, 304, 416, 8), offsets=(0, 1, 1, 18, 21, 37, 40, 40))
CROWDED = Case(size=(700, 304, 416, 4), offsets=(131, 131, 430, 700))


@on_own_engines
@pytest.mark.parametrize(
    "case",
    [
        SPARSE,
        CROWDED,
        replace(SPARSE, format="mxfp4", bias_dtype=BF16, prob_dtype=BF16),
        replace(CROWDED, format="mxfp4", c_dtype=FP16, d_dtype=FP16, bias_dtype=FP16, prob_dtype=FP16),
        replace(SPARSE, format="mxfp8", c_dtype=FP32, bias_dtype=FP32, scale_layout="rows"),
        replace(CROWDED, format="mxfp8", majors="knn", view="padded"),
        Case(size=(512, 304, 416, 2), offsets=(256, 512)),
        Case(size=(300, 304, 416, 40), offsets=(*range(1, 20), *range(280, 301))),
        Case(size=(48, 144, 64, 512), offsets=tuple(48 * (expert + 1) // 512 for expert in range(512))),
    ],
    ids=lambda case: label(replace(case, offsets=None)),
)
def test_any_offsets(engine, device, case):
    call = Call(case, device).wrap().check(engine)
    assert set(call.outputs) == {"c_tensor", "d_tensor", "amax_tensor"}


@on_engines("cudnn_expanded", "cudnn")
def test_cudnn_is_right_on_aligned_experts(engine, device):
    Call(Case(size=(512, 304, 416, 3), offsets=(256, 256, 512), bias_dtype=BF16), device).wrap().check(engine)


@on_own_engines
@pytest.mark.parametrize(
    "case",
    [
        Case("mxfp8", (600, 304, 416, 4), d_dtype=E4M3, offsets=(160, 160, 448, 600)),
        Case("mxfp8", (128, 200, 416, 8), d_dtype=E5M2, offsets=(0, 32, 32, 32, 96, 96, 96, 96), bias_dtype=BF16),
        replace(CROWDED, format="mxfp8", d_dtype=E4M3),
    ],
    ids=["aligned", "aligned_and_sparse", "unaligned_keeps_its_row_wise_outputs"],
)
def test_fp8_d_by_rows_and_by_columns(engine, device, case):
    call = Call(case, device).wrap().check(engine)
    assert set(call.outputs) == {"c_tensor", "d_tensor", "d_col_tensor", "sfd_row_tensor", "sfd_col_tensor"}


@on_own_engines
@pytest.mark.parametrize("case", [SPARSE, CROWDED], ids=["sparse", "crowded"])
def test_bad_offsets_are_clamped(engine, device, case):
    m, experts = case.size[0], case.size[3]
    for pattern in [(-5, 20, 7, 2**31 - 1), (m + 1, 0, -(2**31), m), (30, 20, 10, 0), (0, 0, 0, 0)]:
        Call(replace(case, offsets=(pattern * 2)[:experts]), device).wrap().check(engine)


@on_own_engines
def test_an_idle_experts_weights_reach_nothing(engine, device):
    b = oracle.random_operand("nvfp4", 304, 416, 8, seed=1)
    b.scale_codes[[0, 2, 7]] = oracle.POISON
    call = Call(SPARSE, device, b=b).wrap().check(engine)
    assert call.values("d")[:, :40].isfinite().all()


@on_own_engines
def test_no_tokens(engine, device):
    call = Call(Case(size=(0, 304, 416, 8), offsets=(0,) * 8), device).wrap()
    assert call.outputs["d_tensor"].shape == (0, 304, 1)
    assert call.outputs["amax_tensor"].tolist() == [[0.0]] * 8
    Call(SPARSE, device).wrap().check(engine)


@on_engines("reference")
def test_result_keys_are_nvidias(engine, device):
    result = Call(SPARSE, device).wrapper()
    keys = ["c_tensor", "d_tensor", "d_col_tensor", "amax_tensor", "sfd_row_tensor", "sfd_col_tensor"]
    assert list(result.keys()) == keys
    assert all(result[key] is unpacked for key, unpacked in zip(keys, result, strict=True))


MASKED_FEW = Case(size=(32, 304, 416, 4), masked_m=(0, 5, 32, 17))
MASKED_MANY = Case(size=(300, 304, 416, 4), masked_m=(129, 0, 300, 3))


@on_own_engines
@pytest.mark.parametrize(
    "case",
    [
        MASKED_FEW,
        MASKED_MANY,
        replace(MASKED_FEW, masked_m=(0, 0, 0, 0)),
        replace(MASKED_MANY, masked_m=(-1, 301, 2**31 - 1, -(2**31))),
        replace(MASKED_FEW, format="mxfp8", d_dtype=E4M3),
        replace(MASKED_MANY, format="mxfp4"),
    ],
    ids=label,
)
def test_masked_rows_hold_nan_and_are_not_written(engine, device, case):
    call = Call(case, device).execute().check(engine)
    for name in "cd":
        oracle.assert_equal(f"masked rows of {name}", call.values(name), torch.nan, ~call.routing.valid)


@on_own_engines
@pytest.mark.parametrize("expected_m", [None, 4, 300])
def test_masked_rows_do_not_reach_amax_whatever_is_expected(engine, device, expected_m):
    """Amax skips NaN, so here the masked rows are finite, and far larger than the others."""
    call = Call(MASKED_MANY, device)
    unmasked = Call(replace(MASKED_MANY, masked_m=None), device)
    prob = call.inputs["prob_tensor"].nan_to_num(1e9)
    call.wrap(**unmasked.inputs | {"prob_tensor": prob}, expected_m=expected_m).check(engine)
    assert "amax_tensor" in call.outputs


@on_engines("triton", "mma", "hopper")
@pytest.mark.parametrize(
    ("case", "routings"),
    [
        (SPARSE, [{"offsets": (45,) * 8}, {"offsets": (5, 10, 15, 20, 25, 30, 35, 45)}, {"offsets": (0,) * 8}]),
        (CROWDED, [{"offsets": (0, 0, 1, 700)}, {"offsets": (300, 400, 500, 600)}]),
        (MASKED_MANY, [{"masked_m": (0, 300, 1, 200)}, {"masked_m": (2, 0, 0, 0)}]),
    ],
    ids=["sparse", "crowded", "masked"],
)
def test_a_captured_graph_follows_new_routing(engine, device, case, routings):
    first = Call(case, device)
    graph, result = captured(first.wrapper)
    for seed, routing in enumerate(routings, 1):
        call = Call(replace(case, seed=seed, **routing), device)
        for name, tensor in call.inputs.items():
            oracle.bits(first.inputs[name]).copy_(oracle.bits(tensor))
        graph.replay()
        call.keep(result).check(engine)
