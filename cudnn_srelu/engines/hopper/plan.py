"""Lays out the launches of one tactic."""

from dataclasses import replace

import triton
from triton.experimental.gluon.language import NVMMASharedLayout, constexpr

from cudnn_srelu.engines.hopper.tactics import (
    Tactic,
    cluster_size,
    finds_largest_scales,
    piece,
    registers,
    shared_memory,
    short_height,
    stage_count,
)
from cudnn_srelu.formats import E4M3, E5M2, E8M0, Element, ceil_div, round_up
from cudnn_srelu.formats.scale_layout import ATOM_BYTES, PANEL_ROWS
from cudnn_srelu.jit.compiler import Launch, Pointer, TensorMap, hinted
from cudnn_srelu.jit.launcher import Fitting
from cudnn_srelu.kernels import fold
from cudnn_srelu.kernels.hopper.consumers import ConsumerConfig
from cudnn_srelu.kernels.hopper.gemm import hopper_gemm
from cudnn_srelu.kernels.hopper.pipeline import TokenTiles, WeightScales, WeightTiles
from cudnn_srelu.kernels.hopper.producers import Pace
from cudnn_srelu.kernels.hopper.unfold import Folding
from cudnn_srelu.kernels.hopper.wgmma import STEP_BYTES
from cudnn_srelu.kernels.rounding import find_largest_scales
from cudnn_srelu.lowering.arguments import has_swizzled_scales, is_in_words, scales_argument
from cudnn_srelu.lowering.gemm import Gemm, Lowering
from cudnn_srelu.lowering.tiles import finishes_in_registers, split_k
from cudnn_srelu.problem import Matrix, Scales
from cudnn_srelu.problem.counts import most

_FP8_TYPES = {E4M3: "fp8e4nv", E5M2: "fp8e5"}
_BYTES = {"fp8e4nv": 1, "fp8e5": 1, "bf16": 2, "i32": 4}
_SLAB = 64
_BYTES_IN_FLIGHT = 5_500_000  # of weights, in the whole GPU: enough to keep memory busy


def lower_tactic(lowering: Lowering, tactic: Tactic) -> Gemm:
    problem, device = lowering.problem, lowering.device
    cluster = cluster_size(problem, tactic)
    tiling, tiles = lowering.tiling(tactic.tile_m, tactic.tile_n, cluster=cluster)
    chunks = max(ceil_div(problem.k, tactic.chunk), 1)
    folding = a_units = None
    pieces = piece(problem, tactic), _SLAB
    if not tiles:
        lowering.epilogue(tactic.tile_m, pieces)  # which clears the reductions
        return None
    if tactic.in_bf16:
        tokens, weights = _operands_to_decode(lowering, tactic, chunks)
    elif tactic.method == "round":
        tokens, weights, a_units = _operands_to_round(lowering, tactic, chunks)
    elif tactic.method == "fp8":
        tokens, weights = _fp8_operands(lowering, tactic)
    else:
        tokens, weights, folding = _folded_operands(lowering, tactic, chunks)
    epilogue = lowering.epilogue(tactic.tile_m, pieces, a_units)
    slots, area = device.sm_count * tactic.blocks_per_sm, (tactic.tile_m, tactic.tile_n)
    cuts = chunks, tactic.splits, tactic.slack
    stream_k, blocks = split_k(lowering, area, tiles, *cuts, slots, tactic.consumers, cluster)
    each, consumer, producer = registers(tactic)

    def launch(stages: int) -> Launch:
        config = (
            tactic.consumers,
            stages,
            not tactic.decodes_in_steps,
            2 if chunks >= 4 else 4,  # enough to keep the ring full
            piece(problem, tactic),
            finishes_in_registers(problem),
            tactic.takes_turns,
            consumer,
            producer,
        )
        arguments = tokens, weights, folding, tiling, stream_k, epilogue, ConsumerConfig(*map(constexpr, config))
        pace = _pace(lowering, tactic, blocks, stages)
        return Launch(hopper_gemm, blocks, (*arguments, pace), {"num_warps": 4, "maxnreg": each}, cluster=cluster)

    # Some epilogues' reductions take a little more shared memory, and so cost a stage.
    deepest = stage_count(problem, device, tactic)
    return Fitting(
        [launch(stages) for stages in range(deepest, max(deepest - 2, 1), -1)], shared_memory(device, tactic)
    )


def _pace(lowering: Lowering, tactic: Tactic, blocks: int, stages: int) -> Pace:
    """Chooses how far ahead to load weights and tokens, which matters where weights are read only once or twice."""
    problem, in_flight = lowering.problem, stages
    is_dense = problem.grouping == "dense"  # groups are known only once the previous kernel has ended
    if problem.typical_m <= 128:
        chunk_bytes = blocks * tactic.tile_n * tactic.chunk // problem.b.element.packing
        in_flight = min(max(ceil_div(_BYTES_IN_FLIGHT, chunk_bytes), 2 if is_dense else 4), stages)
    prefetches = is_dense and problem.m <= 256 and not lowering.follows
    return Pace(2 * prefetches, in_flight)


def _tiles_of(base: Pointer, dtype: str, rows: int, row_bytes: int, pitch: int, box: tuple[int, int]) -> TensorMap:
    """Describes an operand's swizzled tiles to TMA. `pitch` and the box's width are in bytes."""
    size = _BYTES[dtype]
    layout = NVMMASharedLayout(min(box[1], 128), 8 * size)
    return TensorMap(
        replace(base, dtype=dtype), (rows, row_bytes // size), pitch // size, (box[0], box[1] // size), layout
    )


def _atoms_of(base: Pointer, atoms: int, box: int) -> TensorMap:
    words = ATOM_BYTES // 4
    return TensorMap(replace(base, dtype="i32"), (atoms, words), words, (box, words), NVMMASharedLayout(0, 32))


def _codes(lowering: Lowering, operand: str, dtype: str, box: tuple[int, int]) -> tuple[TensorMap, int]:
    """Returns an operand's codes for TMA, repacked if need be, and the rows from one batch to the next."""
    matrix: Matrix = getattr(lowering.problem, operand)
    k, rows, batches = lowering.problem.k, lowering.rows(operand), lowering.arguments.batches(operand)
    row_bytes, (pitch, _, batch_stride) = k // matrix.element.packing, matrix.strides
    words = round_up(k, 4) if dtype != "i32" else k  # FP8 is copied as bytes, so its rows can end anywhere
    in_place = (
        is_in_words(matrix, words, batches, 16)
        and 0 < row_bytes <= pitch
        and (batches == 1 or batch_stride % pitch == 0)
    )
    if in_place:
        base, batch_rows = lowering.arguments.pointer(operand, dtype), batch_stride // pitch if batches > 1 else 0
    else:
        row_bytes = pitch = round_up(max(row_bytes, 1), 128)
        base, batch_rows = lowering.repack(operand, pitch), most(rows)
    return _tiles_of(
        base, dtype, (batches - 1) * batch_rows + (rows if in_place else most(rows)), row_bytes, pitch, box
    ), batch_rows


def _tokens(lowering: Lowering, matrix: TensorMap, batch_rows: int, tactic: Tactic, terms: int = 1) -> TokenTiles:
    short, cluster = short_height(lowering.problem, tactic), cluster_size(lowering.problem, tactic)
    box = tactic.tile_m // cluster, matrix.box[1]
    tall = replace(matrix, box=box, declared_rows=8 if tactic.decodes_in_steps else None)
    constants = map(constexpr, (terms, tactic.steps, tactic.tile_m, short, cluster > 1))
    return TokenTiles(tall, replace(tall, box=(short, tall.box[1])) if short else None, batch_rows, *constants)


def _weights(
    descriptor: TensorMap, batch_rows: int, tactic: Tactic, element: Element, scales: WeightScales | None = None
) -> WeightTiles:
    return WeightTiles(
        descriptor,
        batch_rows,
        element.name,
        constexpr(tactic.tile_n // _SLAB),
        scales,
        constexpr(tactic.chunk // tactic.span),
        tactic.method == "direct",
    )


def _packed_weights(lowering: Lowering, tactic: Tactic, scales: WeightScales | None) -> WeightTiles:
    element = lowering.problem.b.element
    return _weights(*_codes(lowering, "b", "i32", (_SLAB, tactic.chunk // element.packing)), tactic, element, scales)


def _operands_to_decode(lowering: Lowering, tactic: Tactic, chunks: int) -> tuple[TokenTiles, WeightTiles]:
    problem, terms, pitch = lowering.problem, lowering.terms("a"), chunks * tactic.chunk
    box = tactic.tile_m, int(STEP_BYTES)
    if tactic.method == "direct":
        pitch, _, batch_stride = problem.a.strides
        batch_rows = batch_stride // pitch if problem.l > 1 else 0
        rows = (problem.l - 1) * batch_rows + lowering.m
        tiles = _tiles_of(lowering.arguments.pointer("a", "bf16"), "bf16", rows, 2 * problem.k, 2 * pitch, box)
    else:
        # TMA is slow to fill in rows that are out of bounds, so the last tile reads spare ones instead.
        expanded, row_bytes = lowering.expand("a", pitch, tactic.span, spare_rows=tactic.tile_m), 2 * terms * pitch
        rows, batch_rows = most(lowering.all_rows("a")) + tactic.tile_m, problem.m
        tiles = _tiles_of(expanded, "bf16", rows, row_bytes, row_bytes, box)
    scales = None if problem.sfb is None else _weight_scales(lowering, problem.sfb, tactic, chunks)
    return _tokens(lowering, tiles, batch_rows, tactic, terms), _packed_weights(lowering, tactic, scales)


def _operands_to_round(lowering: Lowering, tactic: Tactic, chunks: int) -> tuple[TokenTiles, WeightTiles, Pointer]:
    problem, pitch = lowering.problem, chunks * tactic.chunk
    assert problem.sfb is not None
    codes, units = lowering.round_a(pitch, tactic.span, spare_rows=tactic.tile_m)
    rows = most(lowering.all_rows("a")) + tactic.tile_m
    tiles = _tiles_of(codes, "fp8e4nv", rows, pitch, pitch, (tactic.tile_m, int(STEP_BYTES)))
    weights = _packed_weights(lowering, tactic, _weight_scales(lowering, problem.sfb, tactic, chunks))
    return _tokens(lowering, tiles, problem.m, tactic), weights, units


def _weight_scales(lowering: Lowering, scales: Scales, tactic: Tactic, chunks: int) -> WeightScales:
    problem, base = lowering.problem, lowering.arguments.pointer("sfb", "u8")
    finds_largest, largest = finds_largest_scales(problem, tactic), None
    needs_largest = tactic.method == "round" and scales.element == E8M0 and not finds_largest
    if not has_swizzled_scales(problem):
        base, scales = lowering.swizzle_scales("b", scales, lowering.first if needs_largest else None)
    if needs_largest:
        largest = lowering.workspace.reserve(4 * problem.l * round_up(problem.n, PANEL_ROWS), "i32")
        source = scales_argument(base, scales, problem.l)
        lowering.rewrite(find_largest_scales, "b", source, (PANEL_ROWS, 1), 1, largest)
    panel_atoms, batch_atoms = scales.strides[2] // ATOM_BYTES, scales.strides[5] // ATOM_BYTES
    atoms = (problem.l - 1) * batch_atoms + ceil_div(problem.n, 128) * panel_atoms
    blocks, chunk_blocks = ceil_div(problem.k, scales.block), tactic.chunk // scales.block
    return WeightScales(
        _atoms_of(base, atoms, ceil_div(chunk_blocks, 4)),
        batch_atoms,
        panel_atoms,
        scales.element.name,
        constexpr(chunk_blocks),
        None if blocks == chunks * chunk_blocks else blocks,
        largest,
        finds_largest,
    )


def _fp8_operands(lowering: Lowering, tactic: Tactic) -> tuple[TokenTiles, WeightTiles]:
    a, b = lowering.problem.a.element, lowering.problem.b.element
    tokens, a_rows = _codes(lowering, "a", _FP8_TYPES[a], (tactic.tile_m, tactic.chunk))
    weights, b_rows = _codes(lowering, "b", _FP8_TYPES[b], (_SLAB, tactic.chunk))
    return _tokens(lowering, tokens, a_rows, tactic), _weights(weights, b_rows, tactic, b)


def _folded_operands(lowering: Lowering, tactic: Tactic, chunks: int) -> tuple[TokenTiles, WeightTiles, Folding]:
    problem, pitch = lowering.problem, chunks * tactic.chunk
    a, b = (_units(lowering, operand, pitch) for operand in "ab")
    tokens = _tokens(lowering, _folded(lowering, "a", a, pitch, (tactic.tile_m, tactic.chunk)), problem.m, tactic)
    if tactic.method == "fold":
        weights = _weights(_folded(lowering, "b", b, pitch, (_SLAB, tactic.chunk)), problem.n, tactic, E5M2)
    else:
        panel_atoms, batch_atoms = chunks, ceil_div(problem.n, 128) * chunks
        atoms = lowering.workspace.reserve(problem.l * batch_atoms * ATOM_BYTES, "i32")
        lowering.rewrite(fold.fold_scales, "b", b, (fold.PANEL, fold.SCALES_WIDTH), pitch, atoms, panel_atoms)
        descriptor = _atoms_of(atoms, problem.l * batch_atoms, 1)
        scales = WeightScales(descriptor, batch_atoms, panel_atoms, E5M2.name, constexpr(4), None)
        weights = _packed_weights(lowering, tactic, scales)
    most_blocks = max(triton.next_power_of_2(pitch // int(fold.BLOCK)), 128)
    return tokens, weights, Folding(a, b, problem.k, constexpr(most_blocks))


def _units(lowering: Lowering, operand: str, pitch: int) -> fold.Folded:
    panels = lowering.problem.l * ceil_div(lowering.rows(operand), int(fold.PANEL))
    units = lowering.workspace.reserve(4 * panels * int(fold.PANEL), "fp32")
    outliers = lowering.workspace.reserve(panels * pitch // int(fold.BLOCK), "u8")
    folded = fold.Folded(lowering.arguments.matrix(operand, words=True), units, outliers)
    lowering.rewrite(fold.find_units, operand, folded, (fold.PANEL, pitch), pitch, among=lowering.first)
    return folded


def _folded(lowering: Lowering, operand: str, folded: fold.Folded, pitch: int, box: tuple[int, int]) -> TensorMap:
    rows = most(lowering.all_rows(operand)) + box[0]  # with spare ones, as for decoding
    codes = lowering.workspace.reserve(rows * pitch, "i32")
    lowering.rewrite(fold.fold, operand, folded, (fold.PANEL, fold.WIDTH), pitch, codes, hinted(pitch // 4))
    return _tiles_of(codes, "fp8e5", rows, pitch, pitch, box)
