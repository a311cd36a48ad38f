"""The consumer warpgroups, which share a tile's tokens and divide its slabs."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_FIRST_TURN = gl.constexpr(12)  # a named barrier; Triton counts its own from 0, one for each partition


class ConsumerConfig(NamedTuple):
    consumers: gl.constexpr
    stages: gl.constexpr
    promotes: gl.constexpr  # each chunk's FP8 accumulators to fp32; only `allow_fp8` leaves them in the tensor cores
    lookahead: gl.constexpr  # segments that are posted beyond the one being multiplied
    piece: gl.constexpr
    finishes_in_registers: gl.constexpr
    # Left alone, consumers fall into step: they all decode, and then they all queue for the tensor cores.
    takes_turns: gl.constexpr
    consumer_registers: gl.constexpr
    producer_registers: gl.constexpr


@gluon.jit
def await_turn(config: ConsumerConfig, GROUP: gl.constexpr) -> None:
    if config.takes_turns:
        gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,n", [_FIRST_TURN + GROUP], gl.int32, False, 1)


@gluon.jit
def pass_turn(config: ConsumerConfig, GROUP: gl.constexpr) -> None:
    if config.takes_turns:
        NEXT: gl.constexpr = _FIRST_TURN + (GROUP + 1) % config.consumers
        gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,n", [NEXT], gl.int32, False, 1)
