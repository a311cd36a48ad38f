"""Two blocks of a cluster take neighbouring tiles of the same tokens, and TMA multicasts each block's half to both.

Tokens are most of what a tall tile reads from L2, and at the power limit that traffic costs clock speed.

Gluon multicasts only in kernels whose every layout spans the cluster, so this is PTX. That cannot name Gluon's
barriers, and has its own. A spare warp passes each arrival on to the ring, so the consumers know nothing of pairs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.gemm.stream_k import StreamK

PAIR = gl.constexpr(2)

# The pair's barriers, by their offsets. Each stage has one of the first two kinds.
LANDED = gl.constexpr(0)  # Both halves of the tokens have arrived.
VACANT = gl.constexpr(56)  # The other block's consumers are done with the stage.
ENDED = gl.constexpr(112)  # The other block has all its tokens.
BARRIER_BYTES = gl.constexpr(120)


@gl._core.builtin
def _emit(text: gl.constexpr, *inputs: gl.tensor, _semantic=None) -> None:
    """Emits PTX for a whole warp. The inputs are $1 and on, and `chosen` holds in one lane."""
    scoped = f"{{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; {getattr(text, 'value', text)} }} // $0"
    inputs = [_semantic.to_tensor(each) for each in inputs]
    operands = ",".join(["=r", *"r" * len(inputs), "~{memory}"])
    gl.inline_asm_elementwise(scoped, operands, inputs, gl.int32, False, 1, _semantic=_semantic)


@gluon.jit
def make_pair_barriers(barriers: gl.tensor) -> None:
    for offset in gl.static_range(0, BARRIER_BYTES, 8):
        _emit("@chosen mbarrier.init.shared::cta.b64 [$1], 1;", barriers + offset)
    _emit("fence.mbarrier_init.release.cluster;")


@gluon.jit
def join_pair(stream_k: StreamK) -> None:
    """Says that this block's barriers are made. Every warp must do so once, since the hardware counts them all."""
    if stream_k.cluster == PAIR:
        _emit("barrier.cluster.arrive.relaxed.aligned;")


@gluon.jit
def await_pair() -> None:
    _emit("barrier.cluster.wait.aligned;")


@gluon.jit
def expect(barrier: gl.tensor, BYTES: gl.constexpr) -> None:
    _emit("@chosen mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", barrier, BYTES)


@gluon.jit
def wait(barrier: gl.tensor, lap: gl.tensor) -> None:
    _emit(
        ".reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2; @!done bra.uni again;",
        barrier,
        lap,
    )


@gluon.jit
def meet(barrier: gl.tensor, lap: gl.tensor) -> None:
    """Returns once the other block has come this far."""
    _emit(
        ".reg .b32 theirs; mapa.shared::cluster.u32 theirs, $1, $2;"
        "@chosen mbarrier.arrive.shared::cluster.b64 _, [theirs];",
        barrier,
        gl.program_id(0) % PAIR ^ 1,
    )
    wait(barrier, lap)


@gluon.jit
def multicast(target: gl.tensor, barrier: gl.tensor, row: gl.tensor, column: gl.tensor) -> None:
    """Copies a box of tokens to both blocks. Their tensor map is the kernel's first parameter."""
    _emit(
        ".reg .b64 map; .reg .b16 both; mov.b64 map, hopper_gemm_param_0; cvta.param.u64 map, map; mov.b16 both, 3;"
        "@chosen cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [$1], [map, {$4, $3}], [$2], both;",
        target,
        barrier,
        row,
        column,
    )
