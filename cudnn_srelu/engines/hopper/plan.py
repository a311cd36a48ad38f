"""Lays out the launches of one configuration."""

from dataclasses import replace

import triton
from triton.experimental.gluon.language import NVMMASharedLayout, constexpr

from cudnn_srelu.device import Device
from cudnn_srelu.engines.arguments import SLOTS, is_in_words
from cudnn_srelu.engines.compiler import Call, Pointer, TensorMap, compile_call, hinted
from cudnn_srelu.engines.hopper.config import Config, piece, registers, shared_memory, stage_count
from cudnn_srelu.engines.launcher import KernelPlan
from cudnn_srelu.engines.stages import Stages
from cudnn_srelu.formats import E4M3, E5M2, Element, ceil_div, round_up
from cudnn_srelu.kernels import fold
from cudnn_srelu.kernels.hopper.gemm import hopper_gemm
from cudnn_srelu.kernels.hopper.pipeline import Pace, Tokens, Weights, WeightScales
from cudnn_srelu.kernels.hopper.team import Team
from cudnn_srelu.kernels.hopper.unfold import Folding
from cudnn_srelu.kernels.hopper.work import Split
from cudnn_srelu.problem import Matrix, Problem, Scales

_FP8_TYPES = {E4M3: "fp8e4nv", E5M2: "fp8e5"}
_BYTES = {"fp8e4nv": 1, "fp8e5": 1, "bf16": 2, "i32": 4}
_ATOM = 512
_SLAB = 64
_BYTES_IN_FLIGHT = 5_500_000  # of weights, in the whole GPU: enough to keep memory busy


def make_plan(problem: Problem, device: Device, config: Config) -> KernelPlan:
    stages = Stages(problem, device)
    tiling, tiles = stages.tiling(config.tile_m, config.tile_n)
    epilogue = stages.epilogue(piece_columns=64)
    if not tiles:
        return stages.plan(None)
    chunks = max(ceil_div(problem.k, config.chunk), 1)
    folding = None
    if config.method == "decode":
        tokens, weights = _operands_to_decode(stages, config, chunks)
    elif config.method == "fp8":
        tokens, weights = _fp8_operands(stages, config)
    else:
        tokens, weights, folding = _folded_operands(stages, config, chunks)
    split, blocks = _split(stages, config, tiles, chunks)

    each, consumer, producer = registers(config)
    rest_of_team = piece(problem, config), config.takes_turns, consumer, producer
    # Some epilogues' reductions take a little more shared memory, and so cost a stage.
    for depth in range(stage_count(problem, device, config), 1, -1):
        team = Team(*map(constexpr, (config.consumers, depth, *rest_of_team)))
        arguments = tokens, weights, folding, tiling, split, epilogue, team, _pace(problem, config, blocks, depth)
        gemm = Call(hopper_gemm, blocks, arguments, {"num_warps": 4, "maxnreg": each})
        if compile_call(gemm, device.arch).metadata.shared <= shared_memory(device, config):
            break
    return stages.plan(gemm)


def _pace(problem: Problem, config: Config, blocks: int, depth: int) -> Pace:
    """Pacing matters where the weights are read only once or twice, so that memory sets the pace."""
    is_dense = problem.grouping == "dense"  # groups are known only once the previous kernel has ended
    rehearsals = 2 if is_dense and problem.m <= 256 else 0
    if problem.typical_m > 128:
        return Pace(rehearsals, depth)
    chunk_bytes = blocks * config.tile_n * config.chunk // problem.b.element.packing
    return Pace(rehearsals, min(max(ceil_div(_BYTES_IN_FLIGHT, chunk_bytes), 2 if is_dense else 3), depth))


def _tiles_of(base: Pointer, dtype: str, rows: int, row_bytes: int, pitch: int, box: tuple[int, int]) -> TensorMap:
    """`pitch` and the box's width are in bytes."""
    size = _BYTES[dtype]
    layout = NVMMASharedLayout(min(box[1], 128), 8 * size)
    return TensorMap(
        replace(base, dtype=dtype), (rows, row_bytes // size), pitch // size, (box[0], box[1] // size), layout
    )


def _atoms_of(base: Pointer, atoms: int, box: int) -> TensorMap:
    words = _ATOM // 4
    return TensorMap(replace(base, dtype="i32"), (atoms, words), words, (box, words), NVMMASharedLayout(0, 32))


def _codes(stages: Stages, operand: str, dtype: str, box: tuple[int, int]) -> tuple[TensorMap, int]:
    """An operand's codes for the copy engine, and the rows from one batch to the next."""
    matrix: Matrix = getattr(stages.problem, operand)
    k, rows, batches = stages.problem.k, stages.rows(operand), stages.arguments.batches(operand)
    row_bytes, (pitch, _, batch_stride) = k // matrix.element.packing, matrix.strides
    words = round_up(k, 4) if dtype != "i32" else k  # FP8 is copied as bytes, so its rows can end anywhere
    in_place = (
        is_in_words(matrix, words, batches, 16)
        and 0 < row_bytes <= pitch
        and (batches == 1 or batch_stride % pitch == 0)
    )
    if in_place:
        base, batch_rows = Pointer(SLOTS[operand], dtype), batch_stride // pitch if batches > 1 else 0
    else:
        row_bytes = pitch = round_up(max(row_bytes, 1), 128)
        base, batch_rows = stages.repack(operand, pitch), rows
    return _tiles_of(base, dtype, (batches - 1) * batch_rows + rows, row_bytes, pitch, box), batch_rows


def _tokens(descriptor: TensorMap, batch_rows: int, config: Config, terms: int = 1) -> Tokens:
    return Tokens(descriptor, batch_rows, constexpr(terms), constexpr(config.tile_m // config.strip))


def _weights(
    descriptor: TensorMap, batch_rows: int, config: Config, element: Element, scales: WeightScales | None = None
) -> Weights:
    biased = scales is not None and scales.element == E4M3.name
    return Weights(descriptor, batch_rows, element.name, constexpr(config.tile_n // _SLAB), scales, biased)


def _operands_to_decode(stages: Stages, config: Config, chunks: int) -> tuple[Tokens, Weights]:
    problem, terms, pitch = stages.problem, stages.terms("a"), chunks * config.chunk
    # The copy engine is slow to fill in rows that are out of bounds, so the last tile reads spare ones instead.
    expanded, row_bytes = stages.expand("a", pitch, config.chunk, spare_rows=config.tile_m), 2 * terms * pitch
    rows = stages.all_rows("a") + config.tile_m
    tiles = _tiles_of(expanded, "bf16", rows, row_bytes, row_bytes, (config.strip, 2 * config.chunk))
    codes, batch_rows = _codes(stages, "b", "i32", (_SLAB, config.chunk // problem.b.element.packing))
    scales = None if problem.sfb is None else _weight_scales(stages, problem.sfb, config.chunk, chunks)
    return _tokens(tiles, problem.m, config, terms), _weights(codes, batch_rows, config, problem.b.element, scales)


def _weight_scales(stages: Stages, scales: Scales, chunk: int, chunks: int) -> WeightScales:
    problem, base = stages.problem, Pointer(SLOTS["sfb"], "u8")
    aligned = scales.alignment == 16 and (problem.l == 1 or scales.strides[5] % _ATOM == 0)
    in_place = aligned and problem.k > 0 and scales.is_swizzled(problem.n, problem.k)
    if not in_place:
        base, scales = stages.swizzle_scales("b", scales)
    panel_atoms, batch_atoms = scales.strides[2] // _ATOM, scales.strides[5] // _ATOM
    atoms = (problem.l - 1) * batch_atoms + ceil_div(problem.n, 128) * panel_atoms
    blocks, chunk_blocks = ceil_div(problem.k, scales.block), chunk // scales.block
    return WeightScales(
        _atoms_of(base, atoms, ceil_div(chunk_blocks, 4)),
        batch_atoms,
        panel_atoms,
        scales.element.name,
        constexpr(chunk_blocks),
        None if blocks == chunks * chunk_blocks else blocks,
    )


def _fp8_operands(stages: Stages, config: Config) -> tuple[Tokens, Weights]:
    a, b = stages.problem.a.element, stages.problem.b.element
    tokens, a_rows = _codes(stages, "a", _FP8_TYPES[a], (config.tile_m, config.chunk))
    weights, b_rows = _codes(stages, "b", _FP8_TYPES[b], (_SLAB, config.chunk))
    return _tokens(tokens, a_rows, config), _weights(weights, b_rows, config, b)


def _folded_operands(stages: Stages, config: Config, chunks: int) -> tuple[Tokens, Weights, Folding]:
    problem, pitch = stages.problem, chunks * config.chunk
    a, b = (_units(stages, operand, pitch) for operand in "ab")
    tokens = _tokens(_folded(stages, "a", a, pitch, (config.tile_m, config.chunk)), problem.m, config)
    if config.method == "fold":
        weights = _weights(_folded(stages, "b", b, pitch, (_SLAB, config.chunk)), problem.n, config, E5M2)
    else:
        panel_atoms, batch_atoms = chunks, ceil_div(problem.n, 128) * chunks
        atoms = stages.reserve(problem.l * batch_atoms * _ATOM, "i32")
        stages.rewrite(fold.fold_scales, "b", b, (fold.PANEL, fold.SCALES_WIDTH), pitch, atoms, panel_atoms)
        descriptor = _atoms_of(atoms, problem.l * batch_atoms, 1)
        scales = WeightScales(descriptor, batch_atoms, panel_atoms, E5M2.name, constexpr(4), None)
        weights = _weights(*_codes(stages, "b", "i32", (_SLAB, config.chunk // 2)), config, problem.b.element, scales)
    most_blocks = max(triton.next_power_of_2(pitch // int(fold.BLOCK)), 128)
    return tokens, weights, Folding(a, b, problem.k, constexpr(most_blocks))


def _units(stages: Stages, operand: str, pitch: int) -> fold.Folded:
    panels = stages.problem.l * ceil_div(stages.rows(operand), int(fold.PANEL))
    units = stages.reserve(4 * panels * int(fold.PANEL), "fp32")
    strays = stages.reserve(panels * pitch // int(fold.BLOCK), "u8")
    folded = fold.Folded(stages.arguments.matrix(operand, words=True), units, strays)
    stages.rewrite(fold.find_units, operand, folded, (fold.PANEL, pitch), pitch, early=True)
    return folded


def _folded(stages: Stages, operand: str, folded: fold.Folded, pitch: int, box: tuple[int, int]) -> TensorMap:
    rows = stages.all_rows(operand) + box[0]  # with spare ones, as for decoding
    codes = stages.reserve(rows * pitch, "i32")
    stages.rewrite(fold.fold, operand, folded, (fold.PANEL, fold.WIDTH), pitch, codes, hinted(pitch // 4))
    return _tiles_of(codes, "fp8e5", rows, pitch, pitch, box)


def _split(stages: Stages, config: Config, tiles: int, chunks: int) -> tuple[Split, int]:
    """With the number of blocks to launch."""
    slots, share = stages.device.sm_count * config.blocks_per_sm, ceil_div(chunks, config.splits)
    blocks = min(slots, tiles * ceil_div(chunks, share))
    if config.splits == 1:
        return Split(chunks, share, 0, None, None), blocks
    shared = tiles % blocks if stages.problem.grouping == "dense" else min(tiles, blocks)
    parts = stages.reserve(4 * (blocks + shared) * config.tile_m * config.tile_n if shared else 0, "fp32")
    arrivals = stages.reserve(4 * config.consumers * shared, "i32")
    stages.clear(arrivals, config.consumers * shared)
    return Split(chunks, share, config.slack, parts, arrivals), blocks
