"""Random operations, formats, layouts, sizes and views against the oracle. A test's id is its seed.

A test draws one variant, which costs one or two compilations, and then several inputs for it.
"""

import random
from dataclasses import replace

import oracle
import pytest
from oracle import BF16, E2M1, E4M3, E5M2, FORMATS, FP16, FP32
from test_gemm_srelu_utils import Call, Case, PlainCall, PlainCase, on_engines, on_own_engines
from test_grouped_gemm_utils import GroupedCall, GroupedCase

from cudnn_srelu.errors import Unsupported

CALLS = {Case: Call, PlainCase: PlainCall, GroupedCase: GroupedCall}


def draw_size(rng, longest):
    """Often multiples of 16, as models have them; otherwise ragged, or around the edge of a tile."""

    def length(limit):
        edge = rng.choice([16, 64, 128, 256]) + rng.choice([-1, 0, 1])
        return min(limit, rng.choice([rng.randint(1, limit), edge, *[16 * rng.randint(1, limit // 16)] * 2]))

    return rng.choice([rng.randint(1, 20), length(longest)]), length(longest), length(2 * longest)


def draw_mirrored(rng, size, grouping):
    format = rng.choice(list(FORMATS))
    fp4, contiguous = FORMATS[format].element == E2M1, grouping == "offsets"
    majors = rng.choice("kkm") + rng.choice("kkn") + ("n" if contiguous else rng.choice("nnm"))
    backward = grouping is None and rng.random() < 0.3
    m, n, k, l = size
    if fp4:  # the packed axes are even
        m, n, k = m + m % 2 * (majors[0] == "m"), n + n % 2 * (majors[1] == "n"), k + k % 2
    return Case(
        format,
        (m, n, k, l),
        c_dtype=rng.choice([BF16, BF16, FP16, FP32] + [E4M3, E5M2] * (not backward)),
        d_dtype=rng.choice([BF16, BF16, FP16, FP32] + [E4M3, E5M2] * (not fp4)),
        majors=majors,
        view=rng.choice(oracle.VIEWS),
        scale_layout=rng.choice(oracle.SCALE_LAYOUTS),
        amax=rng.random() < 0.5,
        backward=backward,
        bias_dtype=rng.choice([None, BF16, FP32]) if contiguous else None,
        prob_dtype=rng.choice([BF16, FP32]) if contiguous else FP32,
    )


def draw_grouped(rng, size):
    """For the grouped classes, more often backward than forward."""
    case, backward = draw_mirrored(rng, size, "offsets"), rng.random() < 0.75
    is_packed_along_n = FORMATS[case.format].element == E2M1 and case.majors[1] == "n"
    return GroupedCase(
        **vars(case)
        | {
            "backward": backward,
            "bias_dtype": None if backward else case.bias_dtype,
            "clamp": rng.choice([None, None, 2.3]),
        },
        dbias=rng.random() < 0.7,
        pointers=rng.random() < 0.5 and not is_packed_along_n,
        by_expert=rng.random() < 0.5,
        alpha_dtype=rng.choice([FP32, BF16]),
    )


def draw_plain(rng, size):
    b = rng.choice(["nvfp4", "mxfp4", "mxfp8", E4M3])
    m, n, k, l = size
    out_format = rng.choice([None, None, None, "nvfp4", "mxfp4", "mxfp8"])
    return PlainCase(
        a=b if b == E4M3 else rng.choice([b, b, BF16, FP16]),
        b=b,
        size=(m, n + n % 2 * bool(out_format), k + k % 2 * (b in ("nvfp4", "mxfp4")), l),
        view=rng.choice(oracle.VIEWS),
        fp8_scales=tuple(rng.choices([None, "tensor", "row"], k=2)),
        prob=rng.random() < 0.5,
        bias=rng.random() < 0.5,
        activation=rng.choice(["srelu", None]),
        out_dtype=None if out_format else rng.choice([None, FP16, FP32]),
        out_format=out_format,
        return_c=rng.random() < 0.3,
    )


def draw_inputs(rng, case, grouping, resize):
    """Other values, routing and alpha; and with `resize` another M, which serving changes on every step."""
    m, n, k, l = case.size
    m = max(m + 2 * rng.randint(-m // 8, m // 8), 2) if resize else m
    changes = {"size": (m, n, k, l), "seed": rng.getrandbits(24), "alpha": rng.choice([-1, 1]) * rng.uniform(0.1, 2)}
    if grouping:
        counts = [rng.choice([0, m, rng.randint(0, m), 32 * rng.randint(0, m // 32)]) for _ in range(l)]
        if isinstance(case, GroupedCase) and rng.random() < 0.5:  # aligned, as column-wise scales need
            counts = [count if count == m else count - count % (128 if case.by_expert else 32) for count in counts]
        changes[grouping] = tuple(sorted(counts) if grouping == "offsets" else counts)
    return replace(case, **changes)


def run_variant(engine, device, seed, inputs, longest):
    rng = random.Random(f"{engine} {seed}")
    grouping = None if engine.startswith("cudnn") else rng.choice([None, None, "masked_m", "offsets"])
    size = (*draw_size(rng, longest), rng.randint(2, 6) if grouping else rng.choice([1, 1, 2, 3]))
    variant = draw_plain(rng, size) if rng.random() < 0.4 else draw_mirrored(rng, size, grouping)
    run_inputs(engine, device, rng, variant, grouping, inputs)


def run_grouped_variant(engine, device, seed, inputs, longest):
    rng = random.Random(f"{engine} grouped {seed}")
    _, n, k = draw_size(rng, longest)
    size = rng.randint(1, 3 * longest), n, k, rng.randint(1, 6)
    run_inputs(engine, device, rng, draw_grouped(rng, size), "offsets", inputs)


def run_inputs(engine, device, rng, variant, grouping, inputs):
    for index in range(inputs):
        # A cuDNN plan is built for one shape, so it gets few.
        case = draw_inputs(rng, variant, grouping, index % 8 == 1 if engine.startswith("cudnn") else index % 2)
        try:
            CALLS[type(case)](case, device).run().check(engine)
        except Unsupported:
            raise
        except Exception as error:
            raise AssertionError(f"input {index} on {engine}: {case}\n{error}") from error


@pytest.mark.parametrize("seed", range(6))
def test_a_few_variants(engine, device, seed):
    for each in range(seed, 90, 6) if engine == "reference" else [seed]:
        run_variant(engine, device, each, inputs=2, longest=96 if engine == "reference" else 400)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(100, 140))
def test_many_variants(engine, device, seed):
    """On Hopper, 2,000 inputs over 80 variants on our own two engines, and whatever cuDNN takes of 1,000 more."""
    run_variant(engine, device, seed, inputs=25, longest=640)


@on_engines("reference", "interpreted", "triton", "hopper")
@pytest.mark.parametrize("seed", range(2))
def test_a_few_grouped_variants(engine, device, seed):
    for each in range(seed, 40, 2) if engine == "reference" else [seed]:
        run_grouped_variant(engine, device, each, inputs=2, longest=400 if device.type == "cuda" else 96)


@pytest.mark.soak
@on_own_engines
@pytest.mark.parametrize("seed", range(100, 110))
def test_many_grouped_variants(engine, device, seed):
    run_grouped_variant(engine, device, seed, inputs=25, longest=400)
