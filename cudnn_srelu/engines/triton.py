"""The portable engine: every problem, on SM80 and later."""

from dataclasses import dataclass

from triton.language import constexpr

from cudnn_srelu.device import Device
from cudnn_srelu.engines.arguments import matrix_argument
from cudnn_srelu.engines.compiler import Call, TensorMap, hinted
from cudnn_srelu.engines.knobs import agreeing
from cudnn_srelu.engines.launcher import KernelPlan
from cudnn_srelu.engines.protocol import Knobs, Unsupported
from cudnn_srelu.engines.stages import Stages
from cudnn_srelu.formats import BF16, E2M1, E8M0, ceil_div, round_up
from cudnn_srelu.kernels.portable import PIECE, Operand, portable_gemm
from cudnn_srelu.problem import Matrix, Problem

KNOBS = {
    "operands": ("expanded", "streamed", "native"),
    "tile_m": (32, 64, 128),
    "tile_n": (64, 128, 256),
}

# Where the tensor cores read shared memory themselves; elsewhere one stage of the pipeline is in registers.
_ASYNCHRONOUS_MMA = range(90, 120)


@dataclass(frozen=True)
class Config:
    # expanded: both are first written out in bf16. streamed: only A is, and B is decoded in the main loop.
    # native: the block-scaled tensor cores take both as they are.
    operands: str
    tile_m: int
    tile_n: int


def candidates(problem: Problem, device: Device, pinned: Knobs | None = None) -> list[Knobs]:
    if device.arch < 80:
        raise Unsupported(f"it needs SM80 or later, and this is {device.arch_name}")
    m = problem.typical_m
    tiles = [(128, 256)] if device.shared_memory > 160 << 10 else []
    tiles += [(128, 128), (64, 128), (64, 64)]

    def waves_by_bytes(tile: tuple[int, int]) -> int:
        count = problem.l * ceil_div(m, tile[0]) * ceil_div(problem.n, tile[1])
        return ceil_div(count, device.sm_count) * sum(tile)

    expanded = [Config("expanded", *tile) for tile in sorted(tiles, key=waves_by_bytes)]
    streamed = [Config("streamed", rows, 64) for rows in ((32, 64) if m <= 32 else (64, 32))]
    configs = streamed + expanded if m <= 64 else expanded + streamed
    if _multiplies_natively(problem, device):
        # Before Blackwell, Triton emulates it: slowly, but through the same indexing.
        native = [Config("native", 128, 128)]
        configs = native + configs if device.arch >= 100 else configs + native
    return agreeing(configs, pinned)


def _multiplies_natively(problem: Problem, device: Device) -> bool:
    a, b, sfa, sfb = problem.a, problem.b, problem.sfa, problem.sfb
    if sfa is None or sfb is None or (a.element, sfa.element, sfa.block) != (b.element, sfb.element, sfb.block):
        return False
    if a.element == E2M1 and (a.column_major or b.column_major):
        return False
    if sfa.element == E8M0:
        return sfa.block == 32 and device.arch >= 90
    return device.arch >= 100


def build(problem: Problem, device: Device, knobs: Knobs) -> KernelPlan:
    config = Config(**knobs)  # type: ignore[arg-type]
    stages = Stages(problem, device)
    native, terms = config.operands == "native", stages.terms("a")
    tile_k = 64 if config.operands == "expanded" else 128
    pitch = round_up(problem.k, 8 if terms == 1 else tile_k)

    def operand(name: str, tile_rows: int, expanded: bool) -> Operand:
        if not expanded:
            return Operand(stages.arguments.matrix(name, words=not native), None)
        base, columns = stages.expand(name, pitch), stages.terms(name) * pitch
        if device.arch >= 90 and columns:
            return Operand(None, TensorMap(base, (stages.all_rows(name), columns), columns, (tile_rows, tile_k)))
        layout = Matrix.compact(BF16, stages.rows(name), columns)
        return Operand(matrix_argument(base, layout, stages.arguments.batches(name)), None)

    tiling, tiles = stages.tiling(config.tile_m, config.tile_n)
    epilogue = stages.epilogue(int(PIECE))
    if not tiles:
        return stages.plan(None)
    a, b = operand("a", config.tile_m, not native), operand("b", config.tile_n, config.operands == "expanded")
    area = config.tile_m * config.tile_n
    stage_bytes = (config.tile_m + config.tile_n) * tile_k * (problem.b.element.bits if native else 16) // 8
    buffers = (device.shared_memory - (32 << 10)) // stage_bytes  # the rest is the epilogue's
    options = {
        "num_warps": 8 if area > 64 * 128 else 4,
        "num_stages": min(4, buffers if device.arch in _ASYNCHRONOUS_MMA else buffers + 1),
    }
    blocks = min(tiles, device.sm_count * (1 if area >= 64 * 128 else 2))
    k = hinted(pitch) if config.operands == "expanded" else hinted(problem.k, most=32)
    arguments = a, b, tiling, epilogue, k, hinted(pitch), constexpr(tile_k), constexpr(terms), native
    return stages.plan(Call(portable_gemm, blocks, arguments, options))
