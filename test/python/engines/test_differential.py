"""Random operations, formats, layouts, sizes and views against the oracle. A test's id is its seed.

A test draws one variant, which costs one or two compilations, and then several inputs for it.
"""

import random

import pytest
from engines_support import draw_grouped, draw_inputs, draw_mirrored, draw_plain, draw_size
from gemm_calls import Call, Case, PlainCall, PlainCase, on_engines, on_own_engines
from grouped_calls import GroupedCall, GroupedCase

from cudnn_srelu.errors import Unsupported

CALLS = {Case: Call, PlainCase: PlainCall, GroupedCase: GroupedCall}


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


@on_engines("reference", "emulated", "triton", "mma", "hopper")
@pytest.mark.parametrize("seed", range(2))
def test_a_few_grouped_variants(engine, device, seed):
    for each in range(seed, 40, 2) if engine == "reference" else [seed]:
        run_grouped_variant(engine, device, each, inputs=2, longest=400 if device.type == "cuda" else 96)


@pytest.mark.soak
@on_own_engines
@pytest.mark.parametrize("seed", range(100, 110))
def test_many_grouped_variants(engine, device, seed):
    run_grouped_variant(engine, device, seed, inputs=25, longest=400)
