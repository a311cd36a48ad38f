"""The sort and the sum that vLLM puts around Humming's expert GEMMs, one launch each. A pair is a token's choice."""

import torch
import triton
import triton.language as tl

_TALLEST_TILE = tl.constexpr(256)
_COLUMNS = 1024


@triton.jit
def _sort(
    ids: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor | None,
    offsets: tl.tensor,
    pairs: tl.tensor,
    height: tl.tensor,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Sorts pairs, with a program for each expert.

    `order` gets each row's pair given `owners`, else each pair's row.
    """
    expert, bins, lanes = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, CHUNK)
    counts = tl.where(bins == 0, pairs - tl.cdiv(pairs, CHUNK) * CHUNK, 0)  # lanes past the end count as expert 0
    for first in range(0, pairs, CHUNK):
        counts += tl.histogram(tl.load(ids + first + lanes, first + lanes < pairs, other=0), BINS)
    spans = tl.cdiv(counts, height) * height
    start, end = tl.sum(tl.where(bins < expert, spans, 0)), tl.sum(tl.where(bins <= expert, spans, 0))
    tl.store(offsets + expert, start, expert == 0)
    tl.store(offsets + expert + 1, end)
    if start < end:
        free = start
        for first in range(0, pairs, CHUNK):
            pair = first + lanes
            chosen = (tl.load(ids + pair, pair < pairs, other=-1) == expert).to(tl.int32)
            row = free + tl.cumsum(chosen, 0) - 1
            if owners is None:
                tl.store(order + pair, row, chosen == 1)
            else:
                tl.store(order + row, pair, chosen == 1)
            free += tl.sum(chosen)
        if owners is not None:
            places = tl.arange(0, _TALLEST_TILE)
            tl.store(order + free + places, pairs, free + places < end)
            for tile in range(start // height, end // height, _TALLEST_TILE):
                tl.store(owners + tile + places, expert, tile + places < end // height)


@triton.jit
def _sum(
    outputs: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor | None,
    y: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        row = pair if places is None else tl.load(places + pair).to(tl.int64)
        total += tl.load(weights + pair) * tl.load(outputs + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(y + token * WIDTH + columns, total, columns < WIDTH)


def _sorted(
    ids: torch.Tensor, experts: int, height: int, order: torch.Tensor, owners: torch.Tensor | None
) -> torch.Tensor:
    """Returns the offsets: where each expert's rows start, and where the last one's end."""
    offsets, chunk = ids.new_empty(experts + 1), min(max(triton.next_power_of_2(ids.numel()), 128), 4096)
    bins = max(triton.next_power_of_2(experts), 32)
    _sort[(experts,)](ids, order, owners, offsets, ids.numel(), height, bins, chunk, num_warps=max(chunk // 256, 4))
    return offsets


def padded_indices(ids: torch.Tensor, experts: int, height: int) -> dict[str, torch.Tensor]:
    """Returns the pairs by expert, padded to whole tiles with the number of pairs; each tile's expert; and the rows."""
    tiles = ids.numel() // height + experts + 1
    order, owners = ids.new_empty(tiles * height), ids.new_empty(tiles)
    offsets = _sorted(ids, experts, height, order, owners)
    return {"sorted_ids": order, "expert_ids": owners, "num_tokens_padded": offsets[-1:]}


def places_and_offsets(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    places = torch.empty_like(ids)
    return places, _sorted(ids, experts, 1, places, None)


def weighted_sum(outputs: torch.Tensor, weights: torch.Tensor, places: torch.Tensor | None) -> torch.Tensor:
    """Sums each token's rows of `outputs`, which lie at their `places` or else in the order of `weights`."""
    (tokens, top_k), width = weights.shape, outputs.shape[1]
    y = outputs.new_empty((tokens, width))
    _sum[tokens, triton.cdiv(width, _COLUMNS)](outputs, weights, places, y, width, top_k, _COLUMNS)
    return y
