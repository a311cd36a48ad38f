"""Each kernel configuration against the oracle, whether or not a cost model would choose it."""

from contextlib import contextmanager

import oracle
import pytest
import test_gemm_srelu_numerics as numerics
import torch
from gemm_calls import Call, Case, PlainCall, PlainCase, label, same_bits
from local_gpu import local_gpu
from oracle import BF16, E4M3, E5M2, FP16, FP32
from stream_k_cases import TWO_TILE_CASES, takes_two_tile_stream_k, widened

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.planning import pinned
from cudnn_srelu.problem.counts import most

pytestmark = pytest.mark.gpu

RAGGED = (150, 424, 1184, 2)
TALL = (700, 424, 1184, 2)
MANY_TILES = (70, 9000, 1568, 1)  # more than one wave, so that shares straddle tiles


@contextmanager
def only(engine, **knobs):
    if engine == "hopper" and local_gpu().arch != 90:
        pytest.skip("needs SM90")
    with pinned(engine, knobs), record() as launches:
        yield
    assert launches
    assert all(selection.engine == engine and knobs.items() <= selection.knobs.items() for *_, selection in launches)


def run(engine, case, **knobs):
    with only(engine, **knobs):
        Call(case, torch.device("cuda")).run().check(engine)


@pytest.mark.parametrize("splits", [1, 8])
@pytest.mark.parametrize(
    ("format", "tile_m", "tile_n", "chunk"),
    [
        ("nvfp4", 8, 64, 256),
        ("mxfp8", 16, 64, 128),
        ("mxfp4", 16, 128, 256),
        ("mxfp4_16", 32, 256, 128),
        ("nvfp4", 64, 128, 256),
        ("mxfp8_e5m2", 128, 128, 128),
        ("nvfp4", 128, 256, 128),
        ("nvfp4", 32, 192, 256),
        ("mxfp4", 128, 192, 128),
        ("mxfp8", 192, 192, 64),
        ("nvfp4", 192, 128, 64),
        ("mxfp4", 256, 128, 64),
    ],
)
def test_hopper_decoding(format, tile_m, tile_n, chunk, splits):
    for size in (RAGGED, MANY_TILES):
        run("hopper", Case(format, size), method="decode", tile_m=tile_m, tile_n=tile_n, chunk=chunk, splits=splits)


@pytest.mark.parametrize(("case", "tactic"), TWO_TILE_CASES, ids=label)
def test_two_tile_stream_k_hands_each_tiles_head_to_the_next_block(case, tactic):
    sm_count = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    case = widened(case, tactic, sm_count)
    with record() as launches:
        run("hopper", case, **tactic._asdict())
    (gemm,) = (each for each in launches[-1].selection.plan.launches if each.binary.metadata.name == "hopper_gemm")
    assert takes_two_tile_stream_k(case, tactic, most(gemm.blocks))


@pytest.mark.parametrize(
    ("tile_m", "tile_n", "splits", "m", "n"),
    [(128, 128, 4, 125, 4096), (240, 128, 6, 237, 3400), (112, 256, 8, 109, 4040), (256, 128, 4, 1021, 1000)],
)
def test_a_tiles_lots_give_the_same_bits_whether_or_not_its_blocks_run_together(tile_m, tile_n, splits, m, n):
    """Each call fills the GPU, so on several streams some blocks start only when others of their tile have ended."""
    call = PlainCall(PlainCase(BF16, "nvfp4", (m, n, 2080, 1), bias=True), torch.device("cuda"))
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    with only("hopper", method="decode", tile_m=tile_m, tile_n=tile_n, splits=splits):
        call.run().check("hopper")
        torch.cuda._sleep(500_000_000)  # Meanwhile the streams fill up, and then they all start at once.
        with oracle.PoisonedAllocations():
            for stream in streams:
                stream.wait_stream(torch.cuda.default_stream())
                with torch.cuda.stream(stream):
                    results += [call.function() for _ in range(10)]
            torch.cuda.synchronize()
    assert all(same_bits(call.d, each) for each in results)


@pytest.mark.parametrize(
    ("method", "tile_m", "tile_n", "splits", "case"),
    [
        ("decode", 256, 128, 1, PlainCase(BF16, "nvfp4", (4500, 1000, 1184, 1), bias=True)),
        ("decode", 256, 128, 8, PlainCase(BF16, "nvfp4", (1030, 200, 4128, 1), bias=True)),
        ("decode", 128, 256, 2, PlainCase(FP16, "mxfp4", (1100, 2500, 1184, 1))),
        ("direct", 176, 192, 2, PlainCase(BF16, "mxfp4", (1060, 760, 1192, 2), out_dtype=FP32)),
        # These have an odd number of column tiles, so the last block of a row only helps to load.
        ("decode", 208, 128, 2, Case("nvfp4", (1025, 8200, 416, 1), backward=True)),
        ("decode", 144, 192, 1, Case("mxfp8", (1024, 12320, 160, 1), d_dtype=E4M3)),
    ],
    ids=label,
)
def test_pairs_of_blocks_share_their_tokens(method, tile_m, tile_n, splits, case):
    with only("hopper", method=method, tile_m=tile_m, tile_n=tile_n, splits=splits), record() as launches:
        (PlainCall if isinstance(case, PlainCase) else Call)(case, torch.device("cuda")).run().check("hopper")
    assert 2 in [each.cluster for each in launches[-1].selection.plan.launches]


def test_tall_tiles_come_in_several_bands():
    run("hopper", Case("nvfp4", (4500, 424, 1184, 2)), method="decode", tile_m=256, tile_n=128, splits=1)


@pytest.mark.parametrize(("tile_n", "chunk"), [(128, 128), (64, 256)])
def test_blocks_claim_every_tile_of_the_groups_once(tile_n, chunk):
    """Several times as many tiles as are dealt out beforehand, and twice, since the counter must start afresh."""
    for masked_m in ((150, 0, 97, 1), (2, 150, 150, 0)):
        case = Case("nvfp4", (150, 9000, 416, 4), masked_m=masked_m)
        run("hopper", case, method="decode", tile_m=8, tile_n=tile_n, chunk=chunk, splits=1)


@pytest.mark.parametrize(("tile_m", "tile_n", "splits"), [(32, 192, 4), (128, 256, 1), (192, 128, 2)])
@pytest.mark.parametrize(
    "case",
    [
        Case("mxfp8", RAGGED, E5M2, E4M3, majors="mnm"),
        Case("nvfp4", RAGGED, FP32, FP16, backward=True),
        Case("mxfp4", RAGGED, masked_m=(131, 0)),
        Case("mxfp8", (300, 424, 416, 4), d_dtype=E4M3, offsets=(32, 32, 224, 288), bias_dtype=BF16),
    ],
    ids=label,
)
def test_hopper_epilogues(case, tile_m, tile_n, splits):
    run("hopper", case, method="decode", tile_m=tile_m, tile_n=tile_n, splits=splits)


@pytest.mark.parametrize(
    ("tile_m", "tile_n", "splits", "case"),
    [
        (40, 64, 8, Case("nvfp4", RAGGED, backward=True)),
        (72, 256, 3, Case("mxfp8", RAGGED, majors="kkm")),
        (80, 192, 2, Case("mxfp8", RAGGED, d_dtype=E4M3)),
        (96, 128, 4, Case("mxfp4", (152, 424, 1184, 2), backward=True, majors="kkm")),
        (144, 192, 1, Case("nvfp4", TALL, masked_m=(699, 137))),
        (208, 128, 2, Case("nvfp4", TALL, backward=True)),
        (224, 192, 1, Case("mxfp8", (704, 424, 416, 4), d_dtype=E4M3, offsets=(32, 32, 352, 672))),
        (136, 128, 6, Case("mxfp4", TALL, majors="kkm")),
        (24, 64, 2, Case("nvfp4", RAGGED)),
        (56, 128, 1, Case("mxfp8", RAGGED, d_dtype=FP32, masked_m=(150, 89))),
        (112, 256, 2, Case("mxfp4", TALL, backward=True)),
        (176, 192, 1, Case("nvfp4", TALL, d_dtype=FP32)),
        (240, 128, 2, Case("nvfp4", TALL, masked_m=(700, 368))),
    ],
    ids=label,
)
def test_hopper_heights_that_are_no_power_of_two(tile_m, tile_n, splits, case):
    run("hopper", case, method="decode", tile_m=tile_m, tile_n=tile_n, splits=splits)


@pytest.mark.parametrize(
    ("tile_m", "tile_n", "splits", "case"),
    [
        (256, 128, 1, PlainCase(BF16, "nvfp4", TALL, bias=True, return_c=True)),
        (176, 192, 2, PlainCase(BF16, "mxfp4", (701, 424, 1192, 1), out_dtype=FP32)),
        (112, 128, 4, PlainCase(BF16, "nvfp4", (97, 281, 328, 1), out_dtype=FP32)),
        (160, 192, 1, PlainCase(BF16, "mxfp4", RAGGED)),
        (208, 192, 3, PlainCase(BF16, "mxfp4_16", (3, 424, 1184, 1), activation=None)),
    ],
    ids=label,
)
def test_hopper_reading_a_in_place(tile_m, tile_n, splits, case):
    with only("hopper", method="direct", tile_m=tile_m, tile_n=tile_n, splits=splits):
        PlainCall(case, torch.device("cuda")).run().check("hopper")


@pytest.mark.parametrize(
    ("method", "tile_n", "splits"), [("fold", 128, 4), ("fold", 256, 1), ("fold_in_registers", 128, 2)]
)
@pytest.mark.parametrize("case", [{}, {"backward": True, "majors": "kkm"}], ids=label)
def test_hopper_folding(case, method, tile_n, splits):
    run("hopper", Case("mxfp4", RAGGED, **case), method=method, tile_n=tile_n, splits=splits)


@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (numerics.test_an_identity_operand_returns_the_other_bit_for_bit, ("mxfp4", BF16, 256)),
        (numerics.test_nan_reaches_exactly_the_rows_and_columns_that_use_it, ("mxfp4", (300, 560, 800, 1))),
        (numerics.test_mxfp4_zero_blocks_and_zero_rows_may_have_any_scale, (300,)),
        (numerics.test_huge_scales_cancel_tiny_ones, ("mxfp4", 300, 100)),
        (numerics.test_partial_sums_reach_fp32_within_128_of_k, (300,)),
        *((numerics.test_mxfp4_keeps_each_bit_of_a_rows_smallest_block, (300, wide)) for wide in "ab"),
        *(
            (numerics.test_mxfp4_rows_whose_scales_span_many_binades, ((*RAGGED[:3], 1), wide, binades))
            for wide in "ab"
            for binades in (28, 31, 60)
        ),
    ],
    ids=lambda value: getattr(value, "__name__", None) or label(value),
)
@pytest.mark.parametrize(
    ("method", "tile_n", "splits"), [("fold", 256, 1), ("fold", 256, 4), ("fold_in_registers", 128, 4)]
)
def test_folding_at_the_edges_of_its_range(test, arguments, method, tile_n, splits):
    """The cost model folds only large problems, so the public API's tests are repeated with it pinned."""
    with only("hopper", method=method, tile_n=tile_n, splits=splits):
        test("hopper", torch.device("cuda"), *arguments)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize(
    ("case", "tile_m"),
    [
        ({"size": RAGGED}, 128),
        ({"size": (150, 424, 1170, 1), "scale_layout": "rows"}, 64),
        ({"size": (150, 136, 288, 6), "offsets": (0, 1, 1, 131, 140, 140)}, 16),
    ],
    ids=["panels", "row_major_scales", "experts"],
)
def test_native_block_scaling(format, case, tile_m):
    if local_gpu().arch < 90 or local_gpu().host_arch:
        pytest.skip("needs block-scaled tensor cores, or Triton's emulation of them for SM90")
    run("triton", Case(format, **case), operands="native", tile_m=tile_m)


@pytest.mark.parametrize(
    ("operands", "tile_m", "tile_n"),
    [("streamed", 32, 64), ("streamed", 64, 64), ("expanded", 128, 128), ("expanded", 64, 128)],
)
def test_portable_tiles(operands, tile_m, tile_n):
    run("triton", Case("nvfp4", RAGGED), operands=operands, tile_m=tile_m, tile_n=tile_n)
