"""Random cases for the differential tests, and the memory that the long ones watch."""

import gc
import os
from dataclasses import replace
from pathlib import Path

import oracle
from gemm_calls import Case, PlainCase
from grouped_calls import GroupedCase
from oracle import BF16, E2M1, E4M3, E5M2, FORMATS, FP16, FP32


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


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
