"""Lays out the launches of one configuration."""

from dataclasses import replace

import triton
from triton.experimental.gluon.language import NVMMASharedLayout, constexpr

from cudnn_srelu.device import Device
from cudnn_srelu.engines.arguments import SLOTS, is_in_words
from cudnn_srelu.engines.compiler import Call, Pointer, TensorMap, compile_call, hinted
from cudnn_srelu.engines.hopper.config import Config, registers, shared_memory, stage_count
from cudnn_srelu.engines.launcher import KernelPlan
from cudnn_srelu.engines.stages import Stages
from cudnn_srelu.formats import E4M3, E5M2, ceil_div, round_up
from cudnn_srelu.kernels import fold
from cudnn_srelu.kernels.hopper.gemm import Team, hopper_gemm
from cudnn_srelu.kernels.hopper.pipeline import Pace, Tokens, Weights
from cudnn_srelu.kernels.hopper.unfold import Folding
from cudnn_srelu.kernels.hopper.work import Split
from cudnn_srelu.problem import Matrix, Problem, Scales

_FP8_TYPES = {E4M3: "fp8e4nv", E5M2: "fp8e5"}
_BYTES = {"fp8e4nv": 1, "fp8e5": 1, "bf16": 2, "i32": 4}
_ATOM = 512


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
    # Some epilogues' reductions take a little more shared memory, and so cost a stage.
    for depth in range(stage_count(problem, device, config), 1, -1):
        team = Team(*map(constexpr, (config.consumers, depth, config.piece, consumer, producer)))
        arguments = tokens, weights, folding, tiling, split, epilogue, team, _pace(problem, config, depth)
        gemm = Call(hopper_gemm, blocks, arguments, {"num_warps": 4, "maxnreg": each})
        if compile_call(gemm, device.arch).metadata.shared <= shared_memory(device, config):
            break
    return stages.plan(gemm)


def _pace(problem: Problem, config: Config, depth: int) -> Pace:
    if config.tile_m > 64:  # the tensor cores set it
        return Pace(0, depth)
    # Groups are known only once the previous kernel has ended.
    return Pace(2 if problem.grouping == "dense" else 0, 2)


def _tiles_of(base: Pointer, dtype: str, rows: int, row_bytes: int, pitch: int, box: tuple[int, int]) -> TensorMap:
    """`pitch` and the box's width are in bytes."""
    size = _BYTES[dtype]
    layout = NVMMASharedLayout(min(box[1], 128), 8 * size)
    return TensorMap(
        replace(base, dtype=dtype), (rows, row_bytes // size), pitch // size, (box[0], box[1] // size), layout
    )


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


def _unscaled(descriptor: TensorMap, batch_rows: int, element: str) -> Weights:
    return Weights(descriptor, batch_rows, element, None, None, None, None, None)


def _operands_to_decode(stages: Stages, config: Config, chunks: int) -> tuple[Tokens, Weights]:
    problem, terms, pitch = stages.problem, stages.terms("a"), chunks * config.chunk
    expanded, row_bytes = stages.expand("a", pitch, config.chunk), 2 * terms * pitch
    tiles = _tiles_of(expanded, "bf16", stages.all_rows("a"), row_bytes, row_bytes, (config.tile_m, 2 * config.chunk))
    codes, batch_rows = _codes(stages, "b", "i32", (config.tile_n, config.chunk // problem.b.element.packing))
    weights = _unscaled(codes, batch_rows, problem.b.element.name)
    if problem.sfb is not None:
        weights = _with_scales(weights, stages, problem.sfb, config.chunk, chunks)
    return Tokens(tiles, problem.m, constexpr(terms)), weights


def _with_scales(weights: Weights, stages: Stages, scales: Scales, chunk: int, chunks: int) -> Weights:
    problem, base = stages.problem, Pointer(SLOTS["sfb"], "u8")
    aligned = scales.alignment == 16 and (problem.l == 1 or scales.strides[5] % _ATOM == 0)
    in_place = aligned and problem.k > 0 and scales.is_swizzled(problem.n, problem.k)
    if not in_place:
        base, scales = stages.swizzle_scales("b", scales)
    panel_atoms, batch_atoms = scales.strides[2] // _ATOM, scales.strides[5] // _ATOM
    atoms = (problem.l - 1) * batch_atoms + ceil_div(problem.n, 128) * panel_atoms
    blocks, chunk_blocks = ceil_div(problem.k, scales.block), chunk // scales.block
    half = _ATOM // 2  # a box is at most 256 elements wide
    return weights._replace(
        scales=TensorMap(base, (2 * atoms, half), half, (chunk_blocks // 2, half), NVMMASharedLayout(0, 8)),
        batch_atoms=batch_atoms,
        panel_atoms=panel_atoms,
        scale_element=scales.element.name,
        blocks=None if blocks == chunks * chunk_blocks else blocks,
    )


def _fp8_operands(stages: Stages, config: Config) -> tuple[Tokens, Weights]:
    a, b = stages.problem.a.element, stages.problem.b.element
    tokens, a_rows = _codes(stages, "a", _FP8_TYPES[a], (config.tile_m, config.chunk))
    weights, b_rows = _codes(stages, "b", _FP8_TYPES[b], (config.tile_n, config.chunk))
    return Tokens(tokens, a_rows, constexpr(1)), _unscaled(weights, b_rows, b.name)


def _folded_operands(stages: Stages, config: Config, chunks: int) -> tuple[Tokens, Weights, Folding]:
    problem, pitch = stages.problem, chunks * config.chunk
    blocks = pitch // int(fold.BLOCK)

    def folded(operand: str, tile_rows: int) -> tuple[TensorMap, fold.Folded]:
        rows, panels = stages.all_rows(operand), problem.l * ceil_div(stages.rows(operand), int(fold.PANEL))
        codes = stages.reserve(rows * pitch, "i32")
        units, strays = stages.reserve(4 * panels * int(fold.PANEL), "fp32"), stages.reserve(panels * blocks, "u8")
        rest = fold.Folded(stages.arguments.matrix(operand, words=True), units, strays)
        stages.rewrite(fold.find_units, operand, rest, (fold.PANEL, pitch), pitch, early=True)
        stages.rewrite(fold.fold, operand, rest, (fold.PANEL, fold.WIDTH), pitch, codes, hinted(pitch // 4))
        return _tiles_of(codes, "fp8e5", rows, pitch, pitch, (tile_rows, config.chunk)), rest

    (tokens, a), (weights, b) = folded("a", config.tile_m), folded("b", config.tile_n)
    folding = Folding(a, b, problem.k, constexpr(max(triton.next_power_of_2(blocks), 128)))
    return Tokens(tokens, problem.m, constexpr(1)), _unscaled(weights, problem.n, E5M2.name), folding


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
    return Split(chunks, share, 512 // config.chunk, parts, arrivals), blocks
