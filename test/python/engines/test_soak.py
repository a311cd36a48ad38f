"""What a server does to a library: threads, many calls, huge outputs and running out of memory."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import oracle
import pytest
import torch
from engines_support import resident_bytes
from gemm_calls import (
    FEW_ROWS,
    MANY_ROWS,
    Call,
    Case,
    both_regimes,
    on_gpu_engines,
    on_own_engines,
    same_bits,
)
from grouped_calls import GroupedCall, GroupedCase

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.planning import pinned

pytestmark = pytest.mark.soak


def test_eight_threads_on_their_own_streams(engine, device):
    cases = [Case(("nvfp4", "mxfp4")[seed // 4], (FEW_ROWS, MANY_ROWS)[seed % 2], seed=seed) for seed in range(8)]
    serve_from_eight_threads(engine, device, [Call(case, device) for case in cases])


@on_own_engines
def test_the_grouped_backward_gives_the_same_bits_under_load(engine, device):
    """Many tiles add to each dprob and each dbias. Every row has an expert, so that all of each output is written."""
    sizes = {"size": (1280, 560, 288, 4), "offsets": (128, 128, 896, 1280), "backward": True}
    fp8 = {"format": "mxfp8", "d_dtype": oracle.E4M3, "pointers": True, "by_expert": True}
    cases = [GroupedCase(**sizes, **(fp8 if seed % 2 else {}), seed=seed) for seed in range(8)]
    serve_from_eight_threads(engine, device, [GroupedCall(case, device) for case in cases])


def serve_from_eight_threads(engine, device, calls):
    """Each makes its call over and over."""
    start, on_gpu = threading.Barrier(8, timeout=60), device.type == "cuda"

    def serve(call):
        with pinned(engine), record() as launches, torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            start.wait()
            results = [call.wrapper() for _ in range(200 if on_gpu else 5)]
            first = call.keep(results[0]).check(engine).outputs
            assert all(same_bits(first[name], result[name]) for result in results for name in first)
        return {selection.engine for _, _, selection in launches}

    if on_gpu:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(serve, calls)) == [{engine}] * 8
    calls[0].wrap().check(engine)


@on_gpu_engines
def test_100_000_calls_leave_memory_flat(engine, device, launches):
    calls = [Call(Case(size=(m, 560, 800, 1)), device) for m in (1, 13, 64, 300)]

    def serve(count):
        for step in range(count):
            launches.clear()  # the test's own record would grow
            call = calls[step % 4]
            call.keep(call.wrapper(alpha=0.75 + step % 1000))
        torch.cuda.synchronize()
        return resident_bytes(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    host_before, *device_before = serve(4_000)
    host_after, *device_after = serve(100_000)
    assert device_after == device_before
    assert host_after - host_before < 100_000 * 32, "that is a small object for each call"
    for call in calls:
        call.wrap().check(engine)


def repeated(tensor, rows, batch):
    """A matrix or its swizzled scales, repeated along the rows and the batches."""
    order = (2, 0, 1) if tensor.ndim == 3 else (5, 2, 4, 0, 1, 3)
    memory = oracle.bits(tensor).permute(order).repeat(batch, rows, *[1] * (tensor.ndim - 2))
    return memory.movedim(tuple(range(tensor.ndim)), order).view(tensor.dtype)


def repeated_inputs(call, down, across, batch):
    """The inputs of a problem whose outputs are tiled with those of `call`."""
    of_b = ("b_tensor", "sfb_tensor")
    return {name: repeated(each, across if name in of_b else down, batch) for name, each in call.inputs.items()}


def exact_call(m, n, device):
    """Its sums are small integers, which are the same in any order and on any tensor core."""
    a, b = (oracle.operand("nvfp4", (2 * oracle.normal(1, rows, 32, seed=rows)).round()) for rows in (m, n))
    return Call(Case("nvfp4", (m, n, 32, 1), c_dtype=oracle.E4M3), device, a, b)


def assert_tiled(call, result):
    m, n, _, _ = call.case.size
    for name in ("c_tensor", "d_tensor"):
        tiles = oracle.bits(result[name]).permute(2, 0, 1).unflatten(1, (-1, m)).unflatten(3, (-1, n)).flatten(0, 1)
        tile = oracle.bits(call.outputs[name])[:, None, :, 0]
        wrong = torch.cat([(some != tile).flatten(1).any(dim=1) for some in tiles.split(8)]).nonzero().flatten()
        assert not len(wrong), f"{name} is wrong in {len(wrong)} bands of {m} rows, from band {int(wrong[0])}"
    assert result["amax_tensor"] == call.outputs["amax_tensor"]


@on_gpu_engines
@pytest.mark.parametrize(("m", "tiles"), [(384, (86, 129, 1)), (64, (1, 129, 512))], ids=["one_batch", "few_rows"])
def test_an_output_past_2_to_the_31_elements(engine, device, m, tiles):
    call = exact_call(m, 512, device).wrap().check(engine)
    with oracle.PoisonedAllocations():
        result = call.wrapper(**repeated_inputs(call, *tiles))
    assert result["d_tensor"].numel() > 2**31
    assert_tiled(call, result)


@on_gpu_engines
def test_a_view_whose_batches_lie_2_to_the_31_bytes_apart(engine, device):
    for size in (FEW_ROWS, MANY_ROWS):
        call = Call(Case(size=(*size[:3], 2)), device)
        for name in ("b_tensor", "sfb_tensor"):
            near = call.inputs[name]
            call.inputs[name] = oracle.poisoned(near.shape, (*near.stride()[:-1], 2**31 + 512), near.dtype, device)
            oracle.bits(call.inputs[name]).copy_(oracle.bits(near))
        call.wrap().check(engine)


@on_gpu_engines
@both_regimes
def test_a_call_after_running_out_of_memory(engine, device, size):
    call = Call(Case(size=size), device).wrap().check(engine)
    # Small operands whose outputs would take terabytes.
    greedy = exact_call(128, 512, device)
    with pytest.raises(torch.OutOfMemoryError):
        greedy.wrapper(**repeated_inputs(greedy, 8192, 2048, 1))
    call.wrap().check(engine)


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    gc.collect()
    torch.cuda.empty_cache()
