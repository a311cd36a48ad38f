"""What a warm call reuses, what it must not, and where it launches."""

import contextlib
import gc
import multiprocessing
import threading
import weakref
from dataclasses import replace

import pytest
import torch

from cudnn_srelu import (
    GemmSreluSm100,
    compat,
    engine_config,
    explain,
    gemm_srelu,
    gemm_srelu_wrapper_sm100,
    planning,
    quantize,
)
from cudnn_srelu.dispatch import cache, prepared, streams
from cudnn_srelu.dispatch.gemm_entry import GemmEntry
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.engines import reference
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.problem import CPU
from cudnn_srelu.problem.counts import row_range


def operands(m=4, n=24, k=64):
    generator = torch.Generator().manual_seed(0)
    return [quantize(torch.randn(rows, k, generator=generator), "mxfp4") for rows in (m, n)]


def class_arguments():
    a, b = operands()
    c, d = torch.full((2, 4, 24, 1), torch.nan)
    return a.data, b.data, c, d, a.scales, b.scales, torch.ones(4, 1, 1)


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.fixture(autouse=True)
def cold_cache():
    cache.clear()


def test_new_tensors_and_alphas_in_a_known_layout_are_not_validated_again(monkeypatch):
    validations = counted(monkeypatch, GemmEntry, "validate")
    results = [gemm_srelu(*operands(), alpha=alpha, out_dtype=torch.float32) for alpha in (1.0, 2, 4.0)]
    assert len(validations) == 1
    assert torch.equal(results[2], 16 * results[0])


def test_layouts_that_share_their_shapes_are_told_apart_and_all_kept(monkeypatch):
    _, b = operands()
    memory = torch.randn(1024).bfloat16()
    views = [
        memory.as_strided((4, 64), strides, offset) for strides in ((64, 1), (128, 1), (1, 4)) for offset in (0, 1)
    ]
    views.append(views[0].half())
    validations = counted(monkeypatch, GemmEntry, "validate")
    for a in views * 2:
        with record() as launches:
            d = gemm_srelu(a, b, activation=None, out_dtype=torch.float32)
        torch.testing.assert_close(d, (a.double() @ b.dequantize(torch.float64).T).float())
        assert launches[0][0].a.alignment == (2 if a.storage_offset() else 16)
    assert len(validations) == len(views)


def test_a_warm_call_still_refuses_a_wrong_tensor():
    a, b = operands()
    gemm_srelu(a, b, prob=torch.ones(4))
    for prob in (torch.ones(5), torch.ones(4, dtype=torch.int32), torch.ones(4, device="meta"), [1.0] * 4):
        with pytest.raises(ValueError, match=r"^prob "):
            gemm_srelu(a, b, prob=prob)


def test_a_warm_call_still_refuses_an_overlap():
    a, b, c, d, *others = class_arguments()
    op = GemmSreluSm100(a, b, c, d, *others, sf_vec_size=32)
    op.execute(a, b, c, d, *others)
    with pytest.raises(ValueError, match="d_tensor overlaps c_tensor"):
        op.execute(a, b, c, c, *others)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_VARIANTS", 2)
    _, b = operands()
    views = [torch.ones(4, pitch, dtype=torch.bfloat16)[:, :64] for pitch in (64, 72, 80)]
    validations = counted(monkeypatch, GemmEntry, "validate")
    for a in (*views, views[0]):
        gemm_srelu(a, b)
    assert len(validations) == 4
    assert cache.launchers.cache_info().maxsize == cache.prepared_calls.cache_info().maxsize == cache.CACHE_SIZE


def test_neither_the_cache_nor_an_op_keeps_a_tensor_alive():
    arguments = class_arguments()
    op = GemmSreluSm100(*arguments, sf_vec_size=32)
    op.execute(*arguments)
    references = [weakref.ref(tensor) for tensor in arguments]
    del arguments
    gc.collect()
    assert [each() for each in references] == [None] * 7


def test_a_warm_call_follows_a_change_of_engine():
    a, b = operands()
    gemm_srelu(a, b)
    with planning.pinned("triton"), pytest.raises(Unsupported, match="triton"):
        gemm_srelu(a, b)


def test_compile_builds_the_plan_that_execute_uses(monkeypatch):
    planning.selection._select.cache_clear()
    planning.selection._build.cache_clear()
    arguments = class_arguments()
    builds = counted(monkeypatch, reference, "build")
    op = GemmSreluSm100(*arguments, sf_vec_size=32, mma_tiler_mn=[128, 128])
    assert op.check_support()
    assert len(builds) == 0
    op.compile()
    assert len(builds) == 1
    op(*arguments, alpha=3.0)
    assert len(builds) == 1
    assert not arguments[3].isnan().any()


def test_explain_launches_nothing_cold_or_warm():
    a, b, c, d, *others = class_arguments()
    op = GemmSreluSm100(a, b, c, d, *others, sf_vec_size=32)
    for _ in range(2):
        d.fill_(torch.nan)
        explanation = explain(op.execute, a, b, c, d, *others)
        assert d.isnan().all()
        op.execute(a, b, c, d, *others)
        assert not d.isnan().any()
    assert explanation.engine == "reference"
    assert explain(gemm_srelu_wrapper_sm100, a, b, *others, sf_vec_size=32).problem["n"] == 24
    with pytest.raises(ValueError, match="sf_vec_size"):
        explain(gemm_srelu_wrapper_sm100, a, b, *others, sf_vec_size=8)
    with pytest.raises(ValueError, match="len ran no GEMM"):
        explain(len, [])


def test_fp4_outputs_can_be_allocated_in_deterministic_mode():
    expected = gemm_srelu(*operands(), out_format="mxfp4")
    torch._C._set_deterministic_algorithms(True)  # the public form imports the compiler
    try:
        result = gemm_srelu(*operands(), out_format="mxfp4")
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert torch.equal(result.dequantize(), expected.dequantize())


def test_launch_reads_memory_only_as_the_problem_says():
    a, b = operands()
    with record() as launches:
        expected = gemm_srelu(a, b)
    d = torch.full_like(expected, torch.nan)
    parts = {"a": a.data, "b": b.data, "sfa": a.scales, "sfb": b.scales, "d": d}
    first_bytes = {name: part.as_strided((1,), (1,)).view(torch.uint8) for name, part in parts.items()}
    problem, _, selection = launches[0]
    tensors = {**first_bytes, "a_scale": a.global_scale, "b_scale": b.global_scale}
    prepared.Planned(problem, CPU, selection).launch(tensors, {"m": 4, "alpha": 1.0}, None, 0)
    assert torch.equal(d, expected)


@pytest.mark.parametrize(
    ("current_device", "current_stream", "stream", "launched_on", "switches"),
    [
        (1, 64, None, 64, False),
        (1, 64, 64, 64, False),
        (1, 64, 128, 128, True),
        (1, 64, 0, 0, True),
        (1, 0, 1, 0, False),  # CUDA's other name for the default stream
        (0, 64, None, 64, True),
    ],
)
def test_a_launch_switches_only_when_it_must(
    monkeypatch, current_device, current_stream, stream, launched_on, switches
):
    now = {"device": current_device, "stream": current_stream}
    entered = []

    @contextlib.contextmanager
    def switch(what, value):
        entered.append(what)
        before, now[what] = now[what], now[what] if value is None else value
        yield
        now[what] = before

    monkeypatch.setattr(compat, "current_device", lambda: now["device"])
    monkeypatch.setattr(compat, "current_stream", lambda index: now["stream"])
    monkeypatch.setattr(torch.cuda, "device", lambda device: switch("device", device.index))
    monkeypatch.setattr(torch.cuda, "stream", lambda handle: switch("stream", handle))
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle, device: handle)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: 0)

    device = torch.device("cuda", 1)
    if (handle := streams.current_handle(1, device, stream)) is None:
        with streams.switched_to(device, stream):
            handle = streams.current_handle(1, device, None)
    assert handle == launched_on
    assert bool(entered) == switches
    assert now == {"device": current_device, "stream": current_stream}


def test_the_ranges_of_row_counts_leave_no_gap_and_never_cross_a_panel_of_scales():
    ranges = list(dict.fromkeys(map(row_range, range(16385))))
    assert [m for each in ranges for m in each] == list(range(16385))
    assert len(ranges) < 128
    assert all(each[0] > 128 or each[-1] <= 128 for each in ranges)


@pytest.mark.parametrize("counts", [range(9, 17), (4097, 4352, 4353, 4608)])
def test_a_range_of_row_counts_is_validated_once(monkeypatch, counts):
    validations = counted(monkeypatch, GemmEntry, "validate")
    for m in counts:
        (a, b), prob = operands(m), torch.linspace(1, 2, m)
        with record() as launches:
            c, d, *_ = gemm_srelu_wrapper_sm100(
                a.data, b.data, a.scales, b.scales, prob[:, None, None], d_dtype=torch.float32, sf_vec_size=32
            )
        exact = prob[:, None] * (a.dequantize(torch.float64) @ b.dequantize(torch.float64).T).relu().square()
        torch.testing.assert_close(d[..., 0], exact.float())
        assert (c.shape, c.stride(), launches[0].problem.m) == ((m, 24, 1), (24, 1, 24 * m), m)
    assert len(validations) == 1


def test_a_shared_plan_refuses_tensors_that_disagree_about_the_count():
    (a, b), (shorter, _) = operands(4608), operands(4100)
    gemm_srelu(a, b, prob=torch.ones(4608))
    with pytest.raises(ValueError, match=r"^prob has shape \(4100,\)"):
        gemm_srelu(a, b, prob=torch.ones(4100))
    with pytest.raises(ValueError, match=r"^a\.scales has shape"):
        gemm_srelu(replace(a, scales=shorter.scales), b, prob=torch.ones(4608))


def test_a_rule_that_ends_inside_a_range_is_obeyed_to_the_row(tmp_path):
    (tmp_path / "pins.yaml").write_text("version: 1\nrules: [{match: {m: [5, 6]}, engine: hopper}]")
    with engine_config(tmp_path / "pins.yaml"):
        for m in (4, 5, 6, 7):
            with pytest.raises(Unsupported) if m in (5, 6) else contextlib.nullcontext():
                gemm_srelu(*operands(m))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("freed", ["a", "b.data", "b.scales", "prob"])
def test_a_freed_storage_is_refused_by_name(freed, is_warm, device):
    b = operands()[1].to(device)
    a, prob = torch.ones(8, 64, dtype=torch.bfloat16, device=device)[4:], torch.ones(4, device=device)
    if is_warm:
        gemm_srelu(a, b, prob=prob)
    {"a": a, "b.data": b.data, "b.scales": b.scales, "prob": prob}[freed].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{freed} has a storage of 0 bytes"):
        gemm_srelu(a, b, prob=prob)


def test_quantize_refuses_a_freed_storage():
    x = torch.ones(4, 64)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^x has a storage of 0 bytes"):
        quantize(x, "nvfp4")


def test_a_wrappers_result_can_be_sliced():
    a, b, _, _, *others = class_arguments()
    result = gemm_srelu_wrapper_sm100(a, b, *others, sf_vec_size=32)
    c, d = result[:2]
    assert c is result["c_tensor"] and d is result["d_tensor"] and result[-1:] == (None,)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_another_threads_build_plans_as_usual(monkeypatch):
    building, forked, build = threading.Event(), threading.Event(), reference.build

    def slow_build(problem, *rest):
        if problem.n == 26:
            building.set()
            forked.wait(60)
        return build(problem, *rest)

    monkeypatch.setattr(reference, "build", slow_build)
    planning.selection._select.cache_clear()
    planning.selection._build.cache_clear()
    builder = threading.Thread(target=gemm_srelu, args=operands(n=26))
    child = multiprocessing.get_context("fork").Process(target=multiply_in_a_child, args=operands(n=28), daemon=True)
    builder.start()
    building.wait(60)
    child.start()
    forked.set()
    builder.join()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def multiply_in_a_child(a, b):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork either
    assert gemm_srelu(a, b).shape == (4, 28)
