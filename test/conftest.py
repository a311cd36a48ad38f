"""Markers, options, and the `engine` fixture, which forces each engine in turn and proves that it ran.

In any deeper folder, pytest would not find these options before it had taken their values for paths.
"""

import gc
import os
import platform

# The stored models' logits are those of torch's AVX2 kernels. Its AVX-512 ones round bf16 differently.
if platform.machine() == "x86_64":
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

import pytest
import torch
from declining import was_declined
from local_gpu import local_gpu

from cudnn_srelu.problem.device import RUN_AS_ARCHS, RUN_AS_VARIABLE, describe_hardware, running_as

pytest.register_assert_rewrite("oracle")

GPU_ENGINES = ("triton", "mma", "hopper", "cudnn_expanded", "cudnn")
LAUNCHES = pytest.StashKey[tuple]()
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ

if IS_WORKER:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_addoption(parser):
    parser.addoption(
        "--soak", action="store_true", help="also run the long tests, which need up to 10 GB of GPU memory each"
    )
    parser.addoption(
        "--run-as", metavar="ARCH", help=f"on a Hopper GPU, run the code for one of {', '.join(RUN_AS_ARCHS)}"
    )
    parser.addoption(
        "--activations",
        metavar="FILE",
        help="a safetensors file with a trained layer's `x` and `weight`, for offline use",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "soak: long or memory-hungry, and run only with --soak")
    if (arch := config.getoption("run_as")) is not None:
        try:
            os.environ[RUN_AS_VARIABLE] = running_as(describe_hardware(), arch, "--run-as").arch_name
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_report_header():
    return f"GPU: {local_gpu().name}" if torch.cuda.is_available() else []


def pytest_collection_finish():
    """Triton's compiler makes many small objects, and each collection would walk all that has been imported."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports what was frozen as leaked


def pytest_collection_modifyitems(config, items):
    if not config.getoption("soak"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=["reference", *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_ENGINES)])
def engine(request):
    """The name of the engine that every call of this test must run on."""
    from cudnn_srelu.dispatch.observers import record
    from cudnn_srelu.planning import pinned

    name = request.param
    if name == "emulated":  # only where a test asks for it: the triton engine's kernels, on the CPU
        from emulator import emulated

        name, forced = "triton", emulated(80, "triton", tile_n=64)  # narrow tiles compile soonest
    else:
        forced = pinned(name)
    if request.param in GPU_ENGINES:
        gpu = local_gpu()
        if not {"hopper": gpu.arch == 90, "cudnn": gpu.hardware_arch >= 100}.get(name, gpu.arch >= 80):
            pytest.skip(f"{gpu.name} cannot host the {name} engine")
    with forced, record() as launches:
        request.node.stash[LAUNCHES] = name, launches
        yield name


@pytest.fixture
def device(request, engine):
    """Where the tensors for `engine` belong."""
    on_gpu = request.node.callspec.params["engine"] in GPU_ENGINES
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


@pytest.fixture
def launches(request, engine):
    """`(problem, device, selection)` for each call so far."""
    return request.node.stash[LAUNCHES][1]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """A faulting kernel ruins its process's CUDA context. End there, so that no other test takes the blame."""
    if item.get_closest_marker("gpu") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            if IS_WORKER:
                os._exit(1)  # xdist names this test, and starts another worker
            item.session.shouldfail = f"{item.nodeid} left the GPU unusable: {error}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if LAUNCHES not in item.stash:
        return (yield)
    from cudnn_srelu.errors import Unsupported

    name, launches = item.stash[LAUNCHES]
    try:
        result = yield
    except Unsupported as error:
        if name.startswith("cudnn") and was_declined(error):
            pytest.skip(str(error))
        raise
    ran = {selection.engine for _, _, selection in launches}
    assert ran == {name}, f"this test is for the {name} engine, but it ran {sorted(ran) or 'none'}"
    return result
