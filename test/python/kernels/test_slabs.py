"""Weights that are expanded a slab at a time, in the emulator and on a GPU, under limits that small shapes reach."""

import contextlib
from dataclasses import replace

import mlp_oracle as judge
import oracle
import pytest
import torch
from emulator import emulated, forget_calls
from gemm_calls import Call, Case, label
from idle_gpu import idle_gpu
from oracle import BF16, E4M3

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.lowering import slabs
from cudnn_srelu.measure.bench.layer_inputs import blank_module
from cudnn_srelu.measure.bench.layer_shapes import MODELS
from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP
from cudnn_srelu.planning import pinned, selection

KNOBS = {"operands": "expanded", "tile_m": 64, "tile_n": 64}
N, K = 328, 96  # N ends inside the sixth tile
ROW = 2 * 128  # bytes that a row of B is given, since K is rounded up
# Room for two batches, and for less than one.
BY_BATCH, ALONG_N = 2 * N * ROW, 64 * ROW

DENSE = Case("nvfp4", (70, N, K, 3))
MASKED = Case("mxfp4", (70, N, K, 5), masked_m=(0, 70, 0, 0, 3))
CONTIGUOUS = Case("mxfp8", (96, N, K, 5), offsets=(0, 65, 65, 70, 90), bias_dtype=BF16)


def gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@contextlib.contextmanager
def fresh_plans():
    def forget():
        selection._select.cache_clear()
        selection._build.cache_clear()
        forget_calls()

    forget()
    try:
        yield
    finally:
        forget()


@contextlib.contextmanager
def limited(place, limit):
    """Yields the device, the launches, and the emulator's trace if `place` is an architecture to emulate."""
    running = pinned("triton", KNOBS) if place == "cuda" else emulated(place, "triton", **KNOBS)
    with pytest.MonkeyPatch.context() as patch, fresh_plans(), running as ran, record() as launches, torch.no_grad():
        patch.setattr(slabs, "LIMIT", limit)
        patch.setattr(slabs, "_WIDEST_TILE", KNOBS["tile_n"])
        yield "cuda" if place == "cuda" else "cpu", launches, ran


def gemms_of(launches):
    return [each.binary for each in launches[-1].selection.plan.launches if each.binary.name == "portable_gemm"]


def outputs_of(case, place, limit):
    """Checks a call against the oracle, and returns the bits of its outputs and the GEMMs that it launched."""
    with limited(place, limit) as (device, launches, _):
        call = Call(case, device).run().check("triton")
    return {name: oracle.bits(each) for name, each in call.outputs.items() if each is not None}, gemms_of(launches)


@pytest.mark.parametrize(
    ("place", "case"),
    [
        (120, DENSE),  # with TMA and PDL
        gpu(DENSE),
        gpu(replace(DENSE, backward=True)),
        gpu(replace(DENSE, format="mxfp8", d_dtype=E4M3, majors="knn")),
    ],
    ids=label,
)
def test_dense_slabs_give_the_bits_of_whole_weights_with_one_binary(place, case):
    whole, gemms = outputs_of(case, place, slabs.LIMIT)
    assert len(gemms) == 1 and whole
    for limit, count in ((BY_BATCH, 2), (ALONG_N, 3 * 6), (3 * ALONG_N, 3 * 2)):
        cut, gemms = outputs_of(case, place, limit)
        assert (len(gemms), len(set(gemms))) == (count, 1)
        assert all(torch.equal(cut[name], whole[name]) for name in whole)


@pytest.mark.parametrize(
    ("place", "case", "limit", "count"),
    [
        (80, MASKED, BY_BATCH, 3),
        (80, CONTIGUOUS, 3 * ALONG_N, 5 * 2),
        *(gpu(case, *cut) for case in (MASKED, CONTIGUOUS) for cut in ((BY_BATCH, 3), (3 * ALONG_N, 5 * 2))),
    ],
    ids=label,
)
def test_groups(place, case, limit, count):
    _, gemms = outputs_of(case, place, limit)
    assert (len(gemms), len(set(gemms))) == (count, 1)


@pytest.mark.parametrize("limit", [BY_BATCH, slabs.LIMIT])
def test_an_idle_expert_is_not_expanded(limit):
    def accesses(*masked_m):
        with limited(80, limit) as (device, _, ran):
            Call(replace(MASKED, masked_m=masked_m), device).run().check("triton")
        return ran.count("ld", "global", within="load_words"), ran.count("st", "global", within="expand_slab")

    # The masked rows of A are read by the same function, so the calls that are compared have as many of them.
    (reads, writes), (more_reads, more_writes) = accesses(0, 0, 0, 32, 0), accesses(16, 0, 0, 0, 16)
    assert more_writes == 2 * writes > 0 and more_reads > reads
    assert accesses(0, 0, 0, 0, 0) == (0, 0)


@pytest.mark.parametrize(("place", "experts"), [(120, (5,)), gpu((5,)), gpu(())], ids=str)
def test_a_layers_two_gemms_take_turns_in_one_slab(place, experts):
    module = (SquaredReluExperts if experts else SquaredReluMLP).from_weights(**judge.mlp_weights(*experts))
    layers, x = judge.layers_of(module), judge.sample(21, judge.HIDDEN, seed=0)
    ids, weights = judge.routing(21)
    routing = (ids.where(ids != 2, 4), weights) if experts else ()
    wanted = judge.mixture(x, *routing, *layers) if experts else judge.mlp(x.double(), *layers)
    results, counts = [], []
    for limit in (slabs.LIMIT, 96 << 10, 24 << 10):  # whole, three experts at a time, and along N
        with limited(place, limit) as (device, launches, _), oracle.PoisonedAllocations():
            results.append(module.to(device)(x.to(device), *(each.to(device) for each in routing)))
        judge.assert_close(results[-1], wanted)
        counts.append(len(gemms_of(launches)))
    assert counts == ([2, 2 + 2, 5 * (2 + 2)] if experts else [2, 2, 2 + 2])
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("model", ["nemotron_3_nano", "nemotron_h_8b"])
def test_the_weights_of_a_large_layer_take_128_mib_at_most(model, monkeypatch, tmp_path):
    layer, sizes = MODELS[model], {}
    module, x = blank_module(layer, torch.device("cpu")), torch.empty(4096, layer.hidden, dtype=BF16)
    routing = (torch.zeros(4096, layer.top_k, dtype=torch.int32), torch.ones(4096, layer.top_k))
    for operands in ("expanded", "streamed"):  # the second has no copy of the weights
        knobs = KNOBS | {"operands": operands}
        with idle_gpu(monkeypatch, tmp_path, 100), pinned("triton", knobs), record() as launches, torch.no_grad():
            module(x, *routing[: 2 * bool(layer.experts)])
        sizes[operands] = launches[0].selection.plan.workspace_size
    assert 64 << 20 < sizes["expanded"] - sizes["streamed"] <= 128 << 20


@pytest.mark.gpu
def test_slabs_at_the_real_limit_never_overtake_one_another():
    """Each kernel here runs long enough for the next to start beside it, as in a CUDA graph they all do."""
    module = SquaredReluMLP(4096, 21504, device="cuda")
    x = judge.sample(512, 4096, seed=0).cuda()
    with pytest.MonkeyPatch.context() as patch, fresh_plans(), pinned("triton", {"operands": "expanded"}):
        patch.setattr(slabs, "LIMIT", 1 << 40)
        with torch.no_grad():
            whole = module(x)
    with fresh_plans(), pinned("triton", {"operands": "expanded"}), record() as launches, torch.no_grad():
        module(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = module(x)
    assert len(gemms_of(launches)) == 4
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, whole)
