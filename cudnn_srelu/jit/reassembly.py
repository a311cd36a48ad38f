"""Assembles for Hopper the PTX that was compiled for another architecture, so that Hopper can run in its place.

The kernel itself is compiled and cached as it would be for the real GPU. Only its last step, ptxas, is done again.
"""

import functools
import hashlib
import re
from typing import Any

from triton.compiler.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from cudnn_srelu.errors import Unsupported
from cudnn_srelu.jit import failures
from cudnn_srelu.problem.device import HOPPER

_WITHOUT_A_SUBSTITUTE = {
    "the block-scaled tensor cores": re.compile(r"\bmma\.\S*\.block_scale\b"),
    "conversions of FP4, FP6 or E8M0": re.compile(r"\bcvt\.\S*\b(e2m1|e2m3|e3m2|ue8m0)x2\b"),
}
_ON_PAIRS = re.compile(r"\b((?:add|sub|mul|fma)(?:\.\w+)*?)\.f32x2\s+([^;]+);")
_OF_THREE = re.compile(r"\b((?:min|max)(?:\.ftz)?(?:\.NaN)?\.f32)\s+([^,;]+),([^,;]+),([^,;]+),([^,;]+);")


@functools.cache
def hopper_cubin(binary: Any) -> bytes:
    """Returns SM90 machine code for a binary's PTX. Raises `Unsupported` if that needs hardware which Hopper lacks."""
    name, target = binary.metadata.name, binary.metadata.target
    for feature, instruction in _WITHOUT_A_SUBSTITUTE.items():
        if instruction.search(binary.asm["ptx"]):
            raise Unsupported(f"{name} for SM{target.arch} uses {feature}, which the Hopper GPU in its place lacks")
    ptx = hopper_ptx(binary.asm["ptx"])
    with failures.explained(f"SM{target.arch}'s {name}", HOPPER):
        # The entry has a key of its own, so no real GPU is ever given it.
        cache = get_cache_manager(hashlib.sha256(f"{binary.hash}{ptx}".encode()).hexdigest())
        file = f"{name}.sm{target.arch}_on_hopper.cubin"
        if path := cache.get_file(file):
            with open(path, "rb") as stored:
                if cubin := stored.read():
                    return cubin
        # This is the ptxas of the other architecture, which is sure to know the PTX's version.
        cubin = make_backend(target).make_cubin(ptx, {}, binary.metadata, HOPPER)
        cache.put(cubin, file)
    return cubin


def hopper_ptx(ptx: str) -> str:
    """Retargets PTX, and replaces Blackwell's wider instructions by Hopper's that give the same bits."""
    ptx = re.sub(r"^\.target\s+sm_\w+", f".target sm_{HOPPER}a", ptx, flags=re.MULTILINE)
    ptx = _OF_THREE.sub(r"{ .reg .b32 first_two; \1 first_two,\3,\4; \1 \2, first_two,\5; }", ptx)
    return _ON_PAIRS.sub(_one_lane_at_a_time, ptx)


def _one_lane_at_a_time(found: re.Match[str]) -> str:
    """Rewrites arithmetic on pairs of fp32. The first operand is the result."""
    operation, (result, *sources) = found[1], (each.strip() for each in found[2].split(","))
    lanes = [[f"lane{lane}_{index}" for index in range(len(sources))] for lane in range(2)]
    steps = [f".reg .b32 {', '.join(lanes[0] + lanes[1])}"]
    steps += [f"mov.b64 {{{low}, {high}}}, {source}" for low, high, source in zip(*lanes, sources, strict=True)]
    steps += [f"{operation}.f32 {lane[0]}, {', '.join(lane)}" for lane in lanes]
    return f"{{ {'; '.join(steps)}; mov.b64 {result}, {{{lanes[0][0]}, {lanes[1][0]}}}; }}"
