"""The entry points under torch's compiler: the same bits as eager calls, from one graph for every M."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import cudnn_srelu
from cudnn_srelu import BlockScaledTensor, gemm_srelu, quantize
from cudnn_srelu.api import gemm_dsrelu

N, K, EXPERTS = 96, 64, 3
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def plain(device):
    w, bias = quantize(random(N, K, device=device), "nvfp4"), random(N, device=device)
    return lambda x, prob: gemm_srelu(x.bfloat16(), w, prob=prob, alpha=0.5, bias=bias, return_c=True)


def chained(device):
    up, down = quantize(random(N, K, device=device), "mxfp4"), quantize(random(K, N, device=device), "mxfp4")

    def call(x, prob):
        hidden = gemm_srelu(quantize(x, "mxfp4"), up, prob=prob, out_format="mxfp4")
        return hidden.data, gemm_srelu(hidden, down, activation=None)

    return call


def plain_backward(device):
    w = quantize(random(N, K, device=device), "nvfp4")
    return lambda x, prob: gemm_dsrelu(quantize(x, "nvfp4"), w, prob[:, None].repeat(1, N), prob=prob)


def wrapper(device):
    w = quantize(random(N, K, device=device), "nvfp4")

    def call(x, prob):
        a = quantize(x, "nvfp4")
        result = cudnn_srelu.gemm_srelu_wrapper_sm100(
            a.data, w.data, a.scales, w.scales, prob[:, None, None], alpha=1e-6, c_major="m", c_dtype="float32"
        )
        c, _, _, sfd = result
        return c, result["d_tensor"], result[2], sfd

    return call


def backward_wrapper(device):
    w, norm = quantize(random(N, K, device=device), "mxfp8"), torch.ones(1, device=device)

    def call(x, prob):
        a, prob = quantize(x, "mxfp8"), prob[:, None, None]
        return cudnn_srelu.gemm_dsrelu_wrapper_sm100(
            *(a.data, w.data, prob.repeat(1, N, 1), a.scales, w.scales, prob),
            d_dtype=torch.float8_e4m3fn,
            norm_const_tensor=norm,
            sf_vec_size=32,
        )

    return call


def grouped_wrapper(device):
    w, alpha = quantize(random(EXPERTS, N, K, device=device), "mxfp4"), random(EXPERTS, device=device)
    offsets = torch.tensor([3, 3, 1 << 20], dtype=torch.int32, device=device)

    def call(x, prob):
        a = quantize(x, "mxfp4")
        return cudnn_srelu.grouped_gemm_srelu_wrapper_sm100(
            a.data, w.data, a.scales, w.scales, offsets, alpha, prob_tensor=prob[:, None, None], sf_vec_size=32
        )

    return call


def grouped_backward_wrapper(device):
    experts = [quantize(random(N, K, device=device) + expert, "mxfp8") for expert in range(EXPERTS)]
    b_ptrs, sfb_ptrs = torch.tensor([[w.data.data_ptr(), w.scales.data_ptr()] for w in experts], device=device).T
    offsets = torch.tensor([128, 128, 1 << 20], dtype=torch.int32, device=device)
    alpha, norm = random(EXPERTS, device=device).bfloat16(), torch.ones(1, device=device)

    def call(x, prob):
        a, prob = quantize(x, "mxfp8"), prob[:, None, None]
        return cudnn_srelu.grouped_gemm_dsrelu_wrapper_sm100(
            *(a.data, None, prob.repeat(1, N, 1), a.scales, None, offsets, alpha, prob, torch.zeros_like(prob), True),
            *(b_ptrs, sfb_ptrs, N, torch.float8_e4m3fn, "k", norm),
            d_dtype=torch.float8_e4m3fn,
            sf_vec_size=32,
            discrete_col_sfd=True,
        )

    call.keeps_alive = experts
    return call


CALLS = [plain, chained, plain_backward, wrapper, backward_wrapper, grouped_wrapper, grouped_backward_wrapper]


def assert_same_bits(results, expected):
    assert type(results) is type(expected)
    for result, wanted in zip(results, expected, strict=True):
        if wanted is None:
            assert result is None
            continue
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        as_bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[wanted.itemsize]
        assert torch.equal(result.view(as_bits), wanted.view(as_bits))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", CALLS)
def test_one_graph_serves_every_m(make, device):
    call = make(device)
    # On the CPU inductor spends its time in the C++ compiler, so only the test below takes that path.
    counter = CompileCounterWithBackend("aot_eager" if device == "cpu" else "inductor")
    compiled = torch.compile(call, fullgraph=True, backend=counter)
    for m in (130, 200, 300):
        x, prob = random(m, K, device=device), random(m, device=device).abs()
        if not counter.frame_count:
            torch._dynamo.mark_dynamic(x, 0)
            torch._dynamo.mark_dynamic(prob, 0)
        assert_same_bits(compiled(x, prob), call(x, prob))
    assert counter.frame_count == 1


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_takes_block_scaled_tensors_in_and_out(device):
    def call(a, b, scale):
        return gemm_srelu(a, b, out_format="nvfp4", out_global_scale=scale)

    b, scale = quantize(random(N, K, device=device), "mxfp4"), torch.tensor(0.25, device=device)
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for m in (5, 7, 1, 300):
        a = quantize(random(m, K, device=device), "mxfp4")
        result, expected = compiled(a, b, scale), call(a, b, scale)
        assert isinstance(result, BlockScaledTensor)
        assert_same_bits((result.data, result.scales), (expected.data, expected.scales))


@pytest.mark.parametrize("device", DEVICES)
def test_new_values_of_alpha_compile_nothing(device):
    x, w = random(5, K, device=device).bfloat16(), quantize(random(N, K, device=device), "nvfp4")
    counter = CompileCounterWithBackend("aot_eager" if device == "cpu" else "inductor")
    compiled = torch.compile(gemm_srelu, fullgraph=True, dynamic=True, backend=counter)
    for alpha in (0.3 * step for step in range(1, 13)):
        assert_same_bits([compiled(x, w, alpha=alpha)], [gemm_srelu(x, w, alpha=alpha)])
    assert counter.frame_count <= 2


def test_one_row_beside_symbolic_sizes_finds_its_packed_axis():
    call = wrapper("cpu")
    x, prob = random(1, K, device="cpu"), torch.ones(1)
    assert_same_bits(torch.compile(call, fullgraph=True, dynamic=True, backend="eager")(x, prob), call(x, prob))


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cudnn_srelu" and "gemm" in op.name():
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("make", CALLS)
def test_opcheck(make, monkeypatch):
    call = make("cpu")
    with monkeypatch.context() as patch, OurOps() as ops:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        call(random(7, K, device="cpu"), random(7, device="cpu"))
    assert set(torch.library.opcheck(*ops.calls[0]).values()) == {"SUCCESS"}


def test_inputs_that_require_grad_give_results_that_do_not():
    call = plain("cpu")
    x, prob = random(4, K, device="cpu").requires_grad_(), random(4, device="cpu").requires_grad_()
    for version in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        assert not any(result.requires_grad for result in version(x, prob))


def test_a_compiled_call_is_still_validated():
    compiled = torch.compile(plain("cpu"), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"prob has shape \(5,\)"):
        compiled(random(4, K, device="cpu"), random(5, device="cpu"))


def test_execute_and_an_explicit_stream_run_outside_the_graph():
    a, b = (quantize(random(rows, K, device="cpu"), "nvfp4") for rows in (4, N))
    operands, others = (a.data, b.data), (a.scales, b.scales, torch.ones(4, 1, 1))
    expected = cudnn_srelu.gemm_srelu_wrapper_sm100(*operands, *others)
    c, d = (torch.full_like(expected[i], torch.nan) for i in range(2))
    op = cudnn_srelu.GemmSreluSm100(*operands, c, d, *others)
    op.compile()

    @torch.compile(backend="eager")
    def call():
        op.execute(*operands, c, d, *others)
        return cudnn_srelu.gemm_srelu_wrapper_sm100(*operands, *others, stream=0)

    assert_same_bits(call(), expected)
    assert_same_bits((c, d), (expected[0], expected[1]))
