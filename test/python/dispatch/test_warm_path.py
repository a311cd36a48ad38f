"""What the warm path remembers, where it launches, and what it leaves behind."""

import contextlib
import gc
import weakref
from dataclasses import replace

import mlp_oracle as judge
import pytest
import torch
from emulator import emulated_gpu
from idle_gpu import idle_gpu

from cudnn_srelu import compat
from cudnn_srelu.dispatch import cache, call, prepared
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.jit.launcher import KernelPlan
from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP
from cudnn_srelu.planning import pinned

X = judge.sample(7, judge.HIDDEN, seed=0)


@pytest.fixture
def layers():
    return [SquaredReluMLP.from_weights(**judge.mlp_weights()) for _ in range(2)]


@pytest.fixture
def launches(layers, monkeypatch, tmp_path):
    """Yields the addresses and the stream of each launch on a GPU that does nothing."""
    seen = []
    monkeypatch.setattr("idle_gpu.absent_gpu", lambda arch, name: replace(emulated_gpu(arch), name=name))
    with idle_gpu(monkeypatch, tmp_path, 80), torch.no_grad(), pinned("triton", {"operands": "expanded"}):
        # Every output and workspace has one address, as torch's caching allocator gives a model's steps.
        memory = torch.empty(1 << 24, dtype=torch.uint8)
        monkeypatch.setattr(compat, "allocator", lambda *_: lambda *layout: at_start(memory, *layout))
        monkeypatch.setattr(KernelPlan, "launch_at", lambda _, addresses, __, stream: seen.append((addresses, stream)))
        yield seen


def at_start(memory, shape, strides, dtype):
    return memory.view(dtype).as_strided(shape, strides)


@pytest.fixture
def checked(monkeypatch):
    """Collects the prepared call each time that one checks addresses."""
    seen, admit = [], prepared.Prepared.admit
    monkeypatch.setattr(prepared.Prepared, "admit", lambda self, *rest: seen.append(self) or admit(self, *rest))
    return seen


@pytest.mark.parametrize(("freed_below", "checks"), [(0, 0), (1 << 63, 6)])
def test_aligned_addresses_get_a_closer_look_only_if_a_freed_tensor_could_have_them(
    layers, launches, checked, monkeypatch, freed_below, checks
):
    monkeypatch.setattr(prepared, "FREED_BELOW", freed_below)
    monkeypatch.setattr(prepared, "_plain_picker", prepared._plain_picker.__wrapped__)
    for layer in layers * 3:
        layer(x := X.clone())
        assert {x.data_ptr(), layer.down_proj.data.data_ptr()} <= set(launches[-1][0])
    assert len(checked) == checks


def test_a_raw_workspace_is_given_back_if_the_call_is_misaligned_or_refused(layers, launches, monkeypatch):
    layer, held = layers[0], []
    allocate = compat.allocator(None, 0)
    monkeypatch.setattr(compat, "allocator", lambda *_: allocate)
    monkeypatch.setattr(compat, "empty_on_gpu", allocate)
    monkeypatch.setattr(compat, "raw_alloc", lambda size, stream: held.append(256) or 256)
    monkeypatch.setattr(compat, "raw_delete", held.remove)
    for x in (X, torch.empty(X.numel() + 1, dtype=X.dtype)[1:].view_as(X), X):
        with record() as gemms:
            layer(x)
        assert gemms[0].selection.plan.workspace_size and launches[-1][0][-1] == 256 and not held
    layer.down_proj.data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"down\.b has a storage of 0 bytes"):
        layer(X)
    assert not held


def test_a_warm_call_goes_to_its_own_gpu_while_another_is_current(layers, launches, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    layer, current = layers[0], [1]
    layer(X)

    @contextlib.contextmanager
    def switched(device):
        current.append(0)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", switched)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(compat, "current_device", lambda: current[-1])
    monkeypatch.setattr(compat, "current_stream", lambda index: 64 + current[-1])
    launches.clear()
    layer(X)
    assert [stream for _, stream in launches] == [64] and current == [1]


def test_only_the_cache_keeps_a_launcher(layers, launches, monkeypatch):
    layer, kept = layers[0], []
    monkeypatch.setattr(call, "keep", lambda each, known: kept.append(weakref.ref(each)) or cache.keep(each, known))
    layer(X)
    assert kept[-1]() is not None
    gc.disable()
    try:
        cache.clear()
        assert kept[-1]() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["default stream", "side stream", "graph"])
def test_a_warm_calls_workspace_is_freed_and_follows_its_stream(place, monkeypatch):
    monkeypatch.setenv("CUDNN_SRELU_ENGINE", "triton")  # It has a plan for the whole layer on every GPU.
    experts = SquaredReluExperts.from_weights(**judge.mlp_weights(judge.EXPERTS, bias=False)).cuda()
    x, routing = X.cuda(), [each.cuda() for each in judge.routing(7)]
    wanted, other = experts(x, *routing), experts(2 * x, *routing)
    streams, raw_alloc = [], compat.raw_alloc
    monkeypatch.setattr(compat, "raw_alloc", lambda size, stream: streams.append(stream) or raw_alloc(size, stream))
    stream = torch.cuda.current_stream() if place == "default stream" else torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    gc.collect()  # so that no other memory is freed between the two readings
    with torch.cuda.graph(graph, stream=stream) if place == "graph" else torch.cuda.stream(stream):
        y = experts(x, *routing)
        before = torch.cuda.memory_allocated()
        experts(x, *routing)
        after = torch.cuda.memory_allocated()
    assert after == before and streams == [stream.cuda_stream] * 2
    if place == "graph":
        torch.cuda.empty_cache()  # The workspace must lie in the graph's own pool, which this leaves alone.
        x *= 2
        graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(y, other if place == "graph" else wanted)
