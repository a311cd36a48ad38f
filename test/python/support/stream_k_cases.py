"""Problems that the Hopper GEMM shares out as two-tile stream-K, on a GPU of any size."""

from dataclasses import replace

from gemm_calls import Case
from oracle import ceil_div

from cudnn_srelu.engines.hopper.tactics import Tactic

# The N of each is filled in by `widened`.
TWO_TILE_CASES = [
    (Case("nvfp4", (300, None, 2080, 1)), Tactic("decode", 128, 128, 128, 2)),
    (Case("mxfp4", (300, None, 2080, 1)), Tactic("fold", 128, 128, 128, 2)),
    (Case("mxfp8", (270, None, 2080, 1), backward=True), Tactic("decode", 136, 192, 128, 2)),
    (Case("nvfp4", (70, None, 2080, 2), masked_m=(70, 3)), Tactic("decode", 40, 128, 128, 2)),
]


def row_tiles(case, tactic):
    m, _, _, l = case.size
    return sum(ceil_div(rows, tactic.tile_m) for rows in case.masked_m or [m] * l)


def widened(case, tactic, sm_count):
    """Returns the case with just over a wave and a half of tiles, which halves of tiles would not fill evenly."""
    m, _, k, l = case.size
    column_tiles = 3 * sm_count // 2 // row_tiles(case, tactic) + 1
    return replace(case, size=(m, column_tiles * tactic.tile_n - 24, k, l))


def takes_two_tile_stream_k(case, tactic, blocks):
    """Predicts the kernel's own choice. test_emulated.py holds this prediction to what the kernel executes."""
    _, n, k, _ = case.size
    waves, left_over = divmod(row_tiles(case, tactic) * ceil_div(n, tactic.tile_n), blocks)
    if not waves or not left_over:
        return False
    chunks, parts = ceil_div(k, tactic.chunk), min(blocks // left_over, tactic.splits)
    return ceil_div(chunks, parts) > ceil_div(left_over * chunks, blocks) + tactic.slack
