"""What the Gluon tile kernels need for `kernels/gemm`: stream-K's workspace, and the way to finish a tile."""

from triton.language import constexpr

from cudnn_srelu.formats import ceil_div
from cudnn_srelu.kernels.gemm.stream_k import StreamK
from cudnn_srelu.lowering.arguments import has_aligned_16_bit_rows
from cudnn_srelu.lowering.gemm import Lowering
from cudnn_srelu.problem import Problem


def finishes_in_registers(problem: Problem) -> bool:
    """Says whether the epilogue is short enough to unroll, and stores nothing but aligned 16-bit rows and amax."""
    if problem.backward or problem.sfd or problem.width % 8 or problem.activation == "tanh_srelu":
        return False
    return all(has_aligned_16_bit_rows(output) for output in (problem.d, problem.c) if output)


def split_k(
    lowering: Lowering,
    tile: tuple[int, int],
    tiles: int,
    chunks: int,
    splits: int,
    slack: int,
    slots: int,
    groups: int = 1,
    cluster: int = 1,
    opens_counters: bool = False,
) -> tuple[StreamK, int]:
    """Reserves what cutting a tile into up to `splits` parts needs. Returns that, and the number of blocks to launch.

    The GPU holds `slots` blocks at a time, in each of which `groups` sets of warps hand in their own parts. A job
    clears their counters, unless the kernel opens them itself. `tiles` counts those of all blocks in a `cluster`.
    """
    (tile_m, tile_n), share = tile, ceil_div(chunks, splits)
    blocks = min(slots // cluster * cluster, tiles * ceil_div(chunks, share))
    if splits == 1:
        return StreamK(constexpr(cluster), chunks, share, 0, None, None), blocks
    problem, fewest_rows = lowering.problem, lowering.row_counts[0]
    is_known = problem.grouping == "dense" and ceil_div(fewest_rows, tile_m) == ceil_div(problem.m, tile_m)
    shared = 0 if is_known and tiles % blocks == 0 else min(tiles, blocks)
    parts = lowering.workspace.reserve(4 * (blocks + shared) * tile_m * tile_n if shared else 0, "fp32")
    arrivals = lowering.workspace.reserve(8 * groups * shared, "i64")
    if not opens_counters:
        lowering.clear(arrivals, groups * shared)
    return StreamK(constexpr(cluster), chunks, share, slack, parts, arrivals), blocks
