"""The cost model's constants, which `benchmarks/cost_model` measures, fits and checks."""

from typing import NamedTuple


class Costs(NamedTuple):
    """The model does only arithmetic on these, so that the fit can pass an array of candidates for each."""

    # What L2 gives an SM, in bytes a clock.
    l2_bytes: float = 35.1

    # Clocks of an SM. A step is 64 weight rows by 64 of K in bf16, or by 128 in FP8.
    decode: float = 127.0  # to make a step's weights bf16
    direct: float = 233.0  # to do that in K's own order
    round: float = 186.0  # to make them FP8
    promote: float = 163.0  # to add a step's sums to the fp32 ones, where both operands are FP8 already
    issue: float = 1.27  # that each token's multiplication takes from that work
    barriers: float = 263.0  # to hand a chunk from the producer to the consumers

    # Shares of the time to read the weights.
    drift: float = 0.074  # Blocks on one SM drift apart, until the last one reads alone.
    wide_stages: float = 0.0205  # Pacing cannot keep the queue to memory short with stages of over 128 weight rows.

    # Shares of the time to decode.
    exposed_latency: float = 0.294  # A block's only consumer has no other to hide its latencies.
    short_spans: float = 0.172  # A span shorter than the chunk takes more loads, which only a tall tile hides.
    interleaving: float = 0.145  # This much is saved where low tiles' blocks fill each other's gaps.

    # Shares of the main loop's time.
    shallow_ring: float = 1.08  # The ring runs dry, less often with the square of its stages.
    few_registers: float = 0.0685  # The sums leave too few registers for the rest.
    two_slabs: float = 0.0256  # A consumer waits for one slab before it decodes the other's next step.
    long_loops: float = 0.422  # A group's tall tile runs the second of two long unrolled loops.
    static_schedule: float = 0.0459  # Stream-K deals out groups' tiles in advance, so blocks end further apart.
    out_of_step: float = 0.0659  # Shares that straddle tiles no longer read common rows at the same time.

    # Microseconds. An area is 128 × 256 sums.
    job: float = 3.6  # for each launch that rewrites an operand
    bare_start: float = 2.99  # where no such job hides the kernel's start
    scatter: float = 4.62  # for the GEMM before to store 2²² values in pairs, for each 128 of the span
    no_room: float = 0.653  # where the next kernel cannot start beside this one
    stream_k: float = 0.644  # for each whole tile, in a kernel that could have split it
    hand_in: float = 0.617  # for each split tile that a block works on
    store_part: float = 3.81  # to store an area of one part
    add_part: float = 2.24  # to load and add it
    large_part: float = 5.2  # more, for the area's square, since a large part finds few free registers to pass through
    second_part: float = 3.45  # more for an area, where a share ends on a second part and must store that too


COSTS = Costs()
