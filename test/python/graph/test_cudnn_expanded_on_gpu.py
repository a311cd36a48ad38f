"""The planning, copies and launch that both cuDNN engines share, run for real."""

from concurrent.futures import ThreadPoolExecutor

import cudnn
import pytest
import torch
from graph_problems import Case

from cudnn_srelu import compat
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.dispatch.prepared import Planned, select
from cudnn_srelu.engines.cudnn import expanded as cudnn_expanded
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.planning import pinned
from cudnn_srelu.problem import describe_device

pytestmark = pytest.mark.gpu


@pytest.fixture
def built(monkeypatch):
    """The engine and knobs of each plan that cuDNN compiles. No two tests share N, or they would share builds."""
    plans, build = [], cudnn.pygraph.build_plan_at_index

    def noting(graph, index):
        engine_id, knobs = graph.get_engine_and_knobs_at_index(index)
        plans.append({"engine_id": engine_id, **{knob.name: value for knob, value in knobs.items()}})
        return build(graph, index)

    monkeypatch.setattr(cudnn.pygraph, "build_plan_at_index", noting)
    return plans


def run(case, **knobs):
    torch_device = case.tensors["a"].device
    device, stream = describe_device(torch_device), torch.cuda.current_stream().cuda_stream
    with pinned("cudnn_expanded", knobs), record() as launches:
        planned = Planned(case.problem, device, select(case.problem, device))
        planned.launch(case.tensors, case.scalars, compat.allocator(torch_device, device.index), stream)
    assert {selection.engine for _, _, selection in launches} == {"cudnn_expanded"}
    return case


def test_a_pin_reaches_cudnn(built):
    case = Case(shape=(37, 152, 320, 2), device="cuda")
    first, *_, last = cudnn_expanded.candidates(case.problem, describe_device(torch.device("cuda")), {})
    assert last != first
    run(case, **last).check()
    assert [{**plan, "exact_shape": False} for plan in built] == [last]
    with pytest.raises(Unsupported, match="'KERNEL_CFG': 999"):
        run(case, KERNEL_CFG=999)


def test_300_values_of_m_and_of_alpha_cost_at_most_ten_builds(built):
    for m in range(1, 301):
        case = run(Case(shape=(m, 24, 64, 1), device="cuda", alpha=m / 256))
        if m % 16 < 2:
            case.check()
    assert 0 < len(built) <= 10


def test_a_pin_can_ask_for_exact_shapes(built):
    for m in (3, 5):
        run(Case(shape=(m, 56, 64, 2), device="cuda"), exact_shape=True).check()
    assert len(built) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"view": "offset", "scales": "rows", "extras": ("prob", "amax", "bias", "alpha"), "shape": (37, 17, 96, 2)},
        {"view": "padded", "majors": "kkm", "c": torch.float32, "d": torch.float32, "shape": (64, 136, 320, 2)},
        {"extras": ("prob", "amax", "dprob"), "backward": True, "c": None},
        {"extras": ("prob", "a_scale", "b_scale"), "shared": ("a_scale",)},
        {"extras": ("prob", "amax"), "shape": (1, 40, 64, 2)},
        {"activation": "tanh_srelu", "clamp": 1.5, "d": torch.float32},
        {
            "activation": "tanh_srelu",
            "clamp": 1.5,
            "d": torch.float32,
            "backward": True,
            "c": None,
            "extras": ("prob", "dprob"),
        },
    ],
    ids=["copied", "in place", "backward", "global scales", "one row", "clamped", "clamped backward"],
)
def test_what_the_cpu_evaluation_assumes_of_cudnn(options):
    run(Case(device="cuda", **options)).check()


def test_a_plan_outlives_the_thread_that_built_it_and_can_be_captured():
    warm, case = (Case(shape=(37, 88, 320, 2), device="cuda") for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, warm).result()
    run(warm).check()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(case)
    case.tensors["prob"].mul_(0.25)
    case.values["prob"] *= 0.25
    graph.replay()
    case.check()
